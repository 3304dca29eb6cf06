"""A hub name's folder in the Hugging Face cache, with only the files that we read."""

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

from predictor.checkpoints import files, paddlenlp_zoo
from predictor.checkpoints.paddlenlp import standard_config
from predictor.errors import PredictorError

T = TypeVar("T")

_TIMEOUT_S = 20
_PAUSES_S = (1, 2, 4, 8)  # between tries, unless the hub asks for a longer one
_PATIENCE_S = 40  # no try starts later than this
# Where a model or an adapter has these, they complete or override its tokenizer_config.json.
_FURTHER_SETTINGS = (files.ADDED_TOKENS, files.JSON_TEMPLATE, files.JINJA_TEMPLATE, files.SPECIAL_TOKENS)
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST)


def fetch_model(name: str, check_config: Callable[[dict[str, Any]], object]) -> Path:
    """The hub is asked only for files that the cache neither holds nor knows to be absent.

    With PaddleNLP installed, its cache comes first, and its zoo gets the names that the hub does not have.
    """
    if folder := paddlenlp_zoo.find_cached(name):
        return folder
    with quiet_hub():
        snapshot, refusal = Snapshot(name), None
        try:
            config = files.read_json(snapshot.require(files.CONFIG))
        except _NoSuchModel as error:
            if constants.HF_HUB_OFFLINE:
                raise
            refusal = error
        if refusal:  # outside the handler, or the zoo's errors would have the hub's as their cause
            return paddlenlp_zoo.download(name, check_config, refusal)
        check_config(standard_config(config, snapshot.is_known_to_have_pdparams()))
        tokenizer = _fetch_first(snapshot, files.TOKENIZER_FILES)
        if tokenizer.name == files.VOCABULARY:
            snapshot.require(files.MERGES)
        # The weights come last, so that a run that fails before them leaves nothing that looks whole.
        _fetch_settings(snapshot, tokenizer.name)
        cached_first = sorted(files.WEIGHT_FILES, key=lambda file: not (snapshot.folder / file).is_file())
        for path in files.weight_files(_fetch_first(snapshot, cached_first)):
            snapshot.require(path.name)
        return snapshot.folder


def fetch_adapter(name: str, wanted: str) -> Path:
    """A PEFT adapter, with the tokenizer's files that it has. `wanted` says what else the user may give."""
    with quiet_hub():
        snapshot = Snapshot(name)
        for file in (files.PEFT_CONFIG, files.PEFT_WEIGHTS):
            if not snapshot.fetch(file):
                raise PredictorError(
                    f"{name} on the hub has no {file}; give a PEFT adapter saved as safetensors, "
                    f"or download the adapter and give {wanted}"
                )
        # tokenizer_config.json comes last, so the cache knows of it only once it has the others.
        is_known = snapshot.knows(files.TOKENIZER_CONFIG) and not snapshot.went_online
        if not (is_known or constants.HF_HUB_OFFLINE):
            snapshot.fetch_listed([files.TOKENIZER, files.GENERATION_CONFIG, *_FURTHER_SETTINGS])
            snapshot.fetch(files.TOKENIZER_CONFIG)
        return snapshot.folder


def _fetch_first(snapshot: "Snapshot", alternatives: Sequence[str]) -> Path:
    return next(filter(None, map(snapshot.fetch, alternatives)), None) or snapshot.require(alternatives[0])


def _fetch_settings(snapshot: "Snapshot", tokenizer: str) -> None:
    """The files that a model may lack. HF_HUB_OFFLINE says that the cache has all that there is."""
    if constants.HF_HUB_OFFLINE:
        return
    is_known = all(map(snapshot.knows, _needed_settings(snapshot.folder, tokenizer)))
    if snapshot.went_online or not (is_known and files.has_whole_weights(snapshot.folder)):
        snapshot.fetch_listed([files.PEFT_CONFIG, files.PEFT_WEIGHTS, *_FURTHER_SETTINGS])
        snapshot.fetch(files.TOKENIZER_CONFIG)
        for file in _needed_settings(snapshot.folder, tokenizer):
            snapshot.fetch(file)


def _needed_settings(folder: Path, tokenizer: str) -> list[str]:
    """Asking for more, when these have the answer, would send a model that is fully cached online."""
    settings = files.read_optional_json(folder / files.TOKENIZER_CONFIG)
    has_template_file = files.first_present(folder, [files.JINJA_TEMPLATE, files.JSON_TEMPLATE])
    needed = [files.TOKENIZER_CONFIG, files.GENERATION_CONFIG]
    needed += [] if settings.get("eos_token") else [files.SPECIAL_TOKENS]
    needed += [] if settings.get("chat_template") or has_template_file else [files.JINJA_TEMPLATE]
    needed += [] if tokenizer == files.TOKENIZER else [files.ADDED_TOKENS]
    return needed + ([files.PEFT_WEIGHTS] if (folder / files.PEFT_CONFIG).is_file() else [])


class _NoSuchModel(PredictorError):
    """The hub says that it has no model of this name, or could not have one."""


class Snapshot:
    """One commit of a repository: the first file found fixes which, so versions never mix."""

    folder: Path

    def __init__(self, name: str) -> None:
        self.name = name
        self._commit: str | None = None
        self._listing: list[str] | None = None

    @property
    def went_online(self) -> bool:
        return self._listing is not None

    def is_known_to_have_pdparams(self) -> bool:
        """From what has been seen so far, without a request."""
        names = self._listing or [path.name for path in self.folder.iterdir()]
        return files.PDPARAMS in names or files.PDPARAMS_INDEX in names

    def knows(self, file: str) -> bool:
        """Whether the cache holds the file, or word that there is none."""
        return huggingface_hub.try_to_load_from_cache(self.name, file, revision=self._commit) is not None

    def fetch_listed(self, names: Sequence[str]) -> None:
        """Those of the files that the repository has."""
        with self._explaining("list of files"):
            present = self._list_files()
        for file in names:
            if file in present:
                self.fetch(file)

    def fetch(self, file: str) -> Path | None:
        """The file's path, downloaded if need be, or None if the model has no such file."""
        with self._explaining(file):
            found = huggingface_hub.try_to_load_from_cache(self.name, file, revision=self._commit)
            if found is None:
                found = self._download(file)
        if not isinstance(found, str):  # the cache has a mark of its own for a file known to be absent
            return None
        self.folder = Path(found).parent
        self._commit = self.folder.name
        return Path(found)

    def require(self, file: str) -> Path:
        path = self.fetch(file)
        if path is None:
            with self._explaining(file):
                present = self._list_files()
            raise files.lacks_file(self.name, file, present)
        return path

    def _download(self, file: str) -> str | None:
        download = partial(huggingface_hub.hf_hub_download, self.name, file, revision=self._commit)
        if file in self._list_files():
            return str(_retrying(download))
        # Asking all the same marks the file as absent in the cache, so the next run need not go online.
        with suppress(Exception):
            download()
        return None

    def _list_files(self) -> list[str]:
        """Also our test of the network: without one this fails at once, where a download retries."""
        if self._listing is None:
            ask = partial(huggingface_hub.model_info, self.name, revision=self._commit, timeout=_TIMEOUT_S)
            info = _retrying(ask)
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
            is_absent &= not isinstance(cause, errors.GatedRepoError)
            raise (_NoSuchModel if is_absent else PredictorError)(_explain(self.name, file, cause)) from error


def _retrying(request: Callable[[], T]) -> T:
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


def _explain(name: str, file: str, error: BaseException) -> str:
    status = _status(error)
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{name} is gated; accept its terms at {constants.ENDPOINT}/{name}, "
            "then run `hf auth login` or set HF_TOKEN"
        )
    if isinstance(error, errors.HFValidationError):
        return f"{name!r} is neither a folder nor a valid hub name; check the spelling"
    if status in (401, 403, 404):
        return (
            f"{name} is neither a folder nor a model that the hub will serve (HTTP {status}); "
            "check the spelling, and for a private model run `hf auth login` or set HF_TOKEN"
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return (
            f"{name} is not a folder, its {file} is not cached, and HF_HUB_OFFLINE is set; "
            "unset it to download the model, or give a folder"
        )
    if isinstance(error, OSError) and error.errno in _DISK_FAULTS:
        return (
            f"cannot write {file} of {name} to {constants.HF_HUB_CACHE} ({error.strerror}); "
            "make room there, or set HF_HOME to another folder"
        )
    return (
        f"{name} is not a folder, and its {file} could not be downloaded ({files.innermost_cause(error)}); "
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
