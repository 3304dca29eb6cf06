"""A hub name's folder in the Hugging Face cache, with only the files that we read."""

import errno
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors

from predictor.checkpoints import files, paddlenlp_zoo
from predictor.checkpoints.paddlenlp import standard_config
from predictor.errors import PredictorError

logger = logging.getLogger("predictor")

_TIMEOUT_S = 20
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST)


def fetch_model(name: str, check_config: Callable[[dict[str, Any]], object]) -> Path:
    """The hub is asked only for files that the cache neither holds nor knows to be absent.

    With PaddleNLP installed, its cache comes first, and its zoo gets the names that the hub can't serve.
    """
    if folder := paddlenlp_zoo.find_cached(name):
        return folder
    with quiet_hub():
        snapshot, refusal = Snapshot(name), None
        try:
            config = files.read_json(snapshot.require(files.CONFIG))
            check_config(standard_config(config, snapshot.is_known_to_have_pdparams()))
        except PredictorError as error:
            if constants.HF_HUB_OFFLINE:
                raise
            refusal = error
        if refusal:  # outside the handler, or the zoo's errors would have the hub's as their cause
            return paddlenlp_zoo.download(name, check_config, refusal)
        tokenizer = _fetch_first(snapshot, files.TOKENIZER_FILES)
        if tokenizer.name == files.VOCABULARY:
            snapshot.require(files.MERGES)
        cached_first = sorted(files.WEIGHT_FILES, key=lambda file: not (snapshot.folder / file).is_file())
        for path in files.weight_files(_fetch_first(snapshot, cached_first)):
            snapshot.require(path.name)
        try:
            _fetch_settings(snapshot)
            if tokenizer.name != files.TOKENIZER:
                snapshot.fetch(files.ADDED_TOKENS)
        except _HubError as error:
            # Many models have no such file, and everything essential is here.
            logger.warning(
                "cannot ask the hub whether %s has a %s, so going on without it; if it has one, "
                "the chat template or end tokens may be wrong until a run that reaches the hub",
                name,
                error.file,
            )
        return snapshot.folder


def _fetch_first(snapshot: "Snapshot", alternatives: Sequence[str]) -> Path:
    return next(filter(None, map(snapshot.fetch, alternatives)), None) or snapshot.require(alternatives[0])


def _fetch_settings(snapshot: "Snapshot") -> None:
    snapshot.fetch(files.TOKENIZER_CONFIG)
    settings = files.read_optional_json(snapshot.folder / files.TOKENIZER_CONFIG)
    snapshot.fetch(files.GENERATION_CONFIG)
    # Looking for these when tokenizer_config.json has the answer would send a fully cached model online.
    if not settings.get("eos_token"):
        snapshot.fetch(files.SPECIAL_TOKENS)
    has_template = settings.get("chat_template") or (snapshot.folder / files.JSON_TEMPLATE).is_file()
    if not has_template and not snapshot.fetch(files.JINJA_TEMPLATE):
        snapshot.fetch(files.JSON_TEMPLATE)
    if snapshot.went_online:
        # Where a model has these as well, they complete or override tokenizer_config.json.
        snapshot.fetch(files.SPECIAL_TOKENS)
        snapshot.fetch(files.JINJA_TEMPLATE)
        snapshot.fetch(files.JSON_TEMPLATE)


class _HubError(PredictorError):
    """The hub gave neither the file nor word that there is none."""

    file = ""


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
        if file in self._list_files():
            return huggingface_hub.hf_hub_download(self.name, file, revision=self._commit)
        # Asking all the same marks the file as absent in the cache, so the next run need not go online.
        with suppress(Exception):
            huggingface_hub.hf_hub_download(self.name, file, revision=self._commit)
        return None

    def _list_files(self) -> list[str]:
        """Also our test of the network: this fails at once, where a download retries for many seconds."""
        if self._listing is None:
            info = huggingface_hub.model_info(self.name, revision=self._commit, timeout=_TIMEOUT_S)
            self._listing = [entry.rfilename for entry in info.siblings or []]
        return self._listing

    @contextmanager
    def _explaining(self, file: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the HTTP client, and so its errors, differ between hub versions
            fault = _HubError(_explain(self.name, file, error))
            fault.file = file
            raise fault from error


def _explain(name: str, file: str, error: BaseException) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError):
        error = error.__cause__ or error
    status = getattr(getattr(error, "response", None), "status_code", None)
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
        "check the network and run again, or give a folder"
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
