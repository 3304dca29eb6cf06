"""A repository's files, from the Hugging Face cache or else from the hub, with its faults explained."""

import errno
import logging
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name

from predictor.checkpoints import files
from predictor.errors import PredictorError
from predictor.files.writing import replace_file

T = TypeVar("T")

TIMEOUT_S = 20
_PAUSES_S = (1, 2, 4, 8)  # between tries, unless the hub asks for a longer one
_PATIENCE_S = 40  # no try starts later than this
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST)
_LISTINGS = (
    ".predictor_listings"  # in a repository's cache folder, so that they are copied and deleted with it
)


class NoSuchModel(PredictorError):
    """The hub says that it has no model of this name, or could not have one."""


class Snapshot:
    """One commit of a repository: the first file found fixes which, so versions never mix."""

    folder: Path

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self.revision = name, revision  # the revision becomes that commit
        self.label = name if revision is None else f"{name} at revision {revision}"  # for messages
        self._listing: list[str] | None = None
        self._listed_commit: str | None = None

    @property
    def went_online(self) -> bool:
        return self._listing is not None

    def is_known_to_have_pdparams(self) -> bool:
        """From what has been seen so far, without a request."""
        names = self._listing or [path.name for path in self.folder.iterdir()]
        return files.PDPARAMS in names or files.PDPARAMS_INDEX in names

    def knows(self, file: str) -> bool:
        """Whether the cache holds the file, or word that there is none."""
        return huggingface_hub.try_to_load_from_cache(self.name, file, revision=self.revision) is not None

    def cached_files(self) -> list[str]:
        folder = self._in_cache("snapshots")
        return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]

    def known_files(self) -> list[str] | None:
        """All the repository's files, if that takes no request. Offline, the cache has all that there is."""
        with suppress(OSError, ValueError):
            return self._in_cache(_LISTINGS).read_text(encoding="utf-8").splitlines()
        return self.cached_files() if constants.HF_HUB_OFFLINE else None

    def list_files(self, wanted: str = "list of files") -> list[str]:
        """`wanted` is what an error says could not be had."""
        with self._explaining(wanted):
            return self._list_files()

    def remember_files(self, names: Sequence[str]) -> None:
        """For `known_files`: the cached files alone can't show that a choice among them is the only one."""
        path = self._in_cache(_LISTINGS)
        with suppress(OSError):  # the cache may be read-only
            path.parent.mkdir(exist_ok=True)
            replace_file(path, "\n".join(names).encode(errors="replace"))

    def fetch_listed(self, names: Sequence[str]) -> None:
        """Those of the files that the repository has."""
        present = self.list_files()
        for file in names:
            if file in present:
                self.fetch(file)

    def fetch(self, file: str) -> Path | None:
        """The file's path, downloaded if need be, or None if the model has no such file."""
        with self._explaining(file):
            found = huggingface_hub.try_to_load_from_cache(self.name, file, revision=self.revision)
            if found is None:
                found = self._download(file)
        if not isinstance(found, str):  # the cache has a mark of its own for a file known to be absent
            return None
        self.folder = Path(found).parents[file.count("/")]
        if self.folder.name not in (self.revision, self._listed_commit):  # the cache is behind the branch
            self._listing = None
        self.revision = self.folder.name
        return Path(found)

    def require(self, file: str) -> Path:
        path = self.fetch(file)
        if path is None:
            raise files.lacks_file(self.label, file, self.list_files(file))
        return path

    def _in_cache(self, part: str) -> Path:
        """This commit's entry in a part of the repository's cache folder. It need not exist."""
        with self._explaining("list of files"):
            root = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=self.name, repo_type="model"))
            revision = self.revision or constants.DEFAULT_REVISION
            branch = root / "refs" / revision
            return root / part / (branch.read_text() if branch.is_file() else revision)

    def _download(self, file: str) -> str | None:
        download = partial(huggingface_hub.hf_hub_download, self.name, file, revision=self.revision)
        if file in self._list_files():
            return str(retrying(download))
        # Asking all the same marks the file as absent in the cache, so the next run need not go online.
        with suppress(Exception):
            download()
        return None

    def _list_files(self) -> list[str]:
        """Also our test of the network: without one this fails at once, where a download retries."""
        if self._listing is None:
            ask = partial(huggingface_hub.model_info, self.name, revision=self.revision, timeout=TIMEOUT_S)
            info = retrying(ask)
            self._listed_commit = info.sha
            self._listing = [entry.rfilename for entry in info.siblings or []]
        return self._listing

    @contextmanager
    def _explaining(self, file: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the HTTP client, and so its errors, differ between hub versions
            cause = _cause(error)
            is_absent = isinstance(cause, errors.RepositoryNotFoundError | errors.HFValidationError)
            is_absent |= _status(cause) == 404 and not self.went_online
            is_absent &= not isinstance(cause, errors.GatedRepoError | errors.RevisionNotFoundError)
            raise (NoSuchModel if is_absent else PredictorError)(_explain(self, file, cause)) from error


def retrying(request: Callable[[], T]) -> T:
    """Tries again while the hub is busy or failing. What its client retries depends on its version."""
    deadline = time.monotonic() + _PATIENCE_S
    for usual in _PAUSES_S:
        try:
            return request()
        except Exception as error:
            cause = _cause(error)
            if _status(cause) not in (408, 429, *range(500, 600)):
                raise
            asked = cause.response.headers.get("Retry-After", "")
            pause = max(usual, int(asked)) if asked.isdecimal() else usual
            if time.monotonic() + pause > deadline:
                raise
        time.sleep(pause)
    return request()


def _cause(error: BaseException) -> Any:
    return error.__cause__ or error if isinstance(error, errors.LocalEntryNotFoundError) else error


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _explain(snapshot: Snapshot, file: str, error: BaseException) -> str:
    name, label, status = snapshot.name, snapshot.label, _status(error)
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{name} is gated; accept its terms at {constants.ENDPOINT}/{name}, "
            "then run `hf auth login` or set HF_TOKEN"
        )
    if isinstance(error, errors.HFValidationError):
        return f"{name!r} is neither a folder nor a valid hub name; check the spelling"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no revision {snapshot.revision}; give one of its branches, tags or commits"
    if status in (401, 403, 404):
        return (
            f"{label} is neither a folder nor a model that the hub will serve (HTTP {status}); "
            "check the spelling, and for a private model run `hf auth login` or set HF_TOKEN"
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return (
            f"{label} is not a folder, its {file} is not cached, and HF_HUB_OFFLINE is set; "
            "unset it to download the model, or give a folder"
        )
    if isinstance(error, OSError) and error.errno in _DISK_FAULTS:
        return (
            f"cannot write {file} of {name} to {constants.HF_HUB_CACHE} ({error.strerror}); "
            "make room there, or set HF_HOME to another folder"
        )
    return (
        f"{label} is not a folder, and its {file} could not be downloaded ({files.innermost_cause(error)}); "
        "check the network and run again, give a folder, or set HF_HUB_OFFLINE=1 to use just what is cached"
    )


@contextmanager
def quiet_hub() -> Iterator[None]:
    """Hide the library's advice and retry messages. Its download bars stay."""
    hub_logger = huggingface_hub.logging.get_logger()
    level = hub_logger.level
    hub_logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        hub_logger.setLevel(level)
