"""Names from PaddleNLP's model zoo, downloaded by PaddleNLP into its own cache."""

import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path

from predictor.checkpoints import files
from predictor.checkpoints.naming import CheckConfig
from predictor.checkpoints.paddlenlp import standard_config
from predictor.checkpoints.paddlenlp_package import import_paddlenlp, is_installed, quiet_paddlenlp
from predictor.errors import PredictorError

logger = logging.getLogger("predictor")

_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_OPTIONAL_FILES = (
    files.TOKENIZER_CONFIG,
    files.SPECIAL_TOKENS,
    files.ADDED_TOKENS,
    files.JSON_TEMPLATE,
    files.GENERATION_CONFIG,
)


def may_have(name: str) -> bool:
    """Whether the functions below may be given this name."""
    return bool(_NAME.fullmatch(name)) and is_installed()


def find_cached(name: str) -> Path | None:
    """The name's folder in PaddleNLP's cache, if the whole model is there. Imports nothing."""
    folder = _folder(name)
    has_rest = os.path.isfile(folder / files.CONFIG) and files.first_present(folder, files.TOKENIZER_FILES)
    return folder if has_rest and files.has_whole_weights(folder) else None


def download(name: str, check_config: CheckConfig, refusal: PredictorError) -> Path:
    """`refusal` says that the Hugging Face hub has no such model. It stands if the zoo lacks the name too."""
    try:
        model = _ZooModel(name)
        config = model.fetch(files.CONFIG)
    except PredictorError as error:
        raise PredictorError(f"{refusal} (also, {error})") from error
    if config is None:
        raise PredictorError(f"{refusal} (PaddleNLP's model zoo has no such name)") from refusal
    check_config(standard_config(files.read_json(config), is_paddlenlp=True))
    logger.warning("downloading %s from PaddleNLP's model zoo into %s", name, config.parent)
    if model.require(files.TOKENIZER_FILES).name == files.VOCABULARY:
        model.require([files.MERGES])
    for file in _OPTIONAL_FILES:
        model.fetch(file)
    # The weights come last, so a folder that has them all needs no further request.
    for path in files.weight_files(model.require(files.WEIGHT_FILES)):
        model.require([path.name])
    return config.parent


def _folder(name: str) -> Path:
    return Path(os.environ.get("PPNLP_HOME") or os.path.expanduser("~/.paddlenlp"), "models", name).absolute()


class _ZooModel:
    def __init__(self, name: str) -> None:
        self._name, self._folder = name, _folder(name)
        self._bos = import_paddlenlp("utils.download.bos_download")
        # The GPT-2 models share their tokenizer's files, whose addresses are in PaddleNLP's code.
        addresses = import_paddlenlp("transformers").GPTTokenizer.pretrained_resource_files_map
        self._elsewhere = {
            file: self._bos.ENDPOINT + addresses[key][name].partition(".com/paddlenlp")[2]
            for file, key in [(files.VOCABULARY, "vocab_file"), (files.MERGES, "merges_file")]
            if name in addresses[key]
        }

    def fetch(self, file: str) -> Path | None:
        """The file's path, downloaded if need be, or None if the model has no such file."""
        if (self._folder / file).is_file():
            return self._folder / file
        url = self._elsewhere.get(file) or self._bos.bos_url(self._name, file)
        try:
            with quiet_paddlenlp():
                # Its own test for a file takes any fault of the server for an absence.
                try:
                    self._bos.get_bos_file_metadata(url)
                except self._bos.EntryNotFoundError:
                    return None
                cache = self._folder.parents[self._name.count("/")]
                return Path(self._bos.bos_download(self._name, file, cache_dir=cache, url=url))
        except Exception as error:  # its HTTP client's errors, and the disk's
            raise PredictorError(
                f"{file} of {self._name} could not be downloaded from PaddleNLP's model zoo "
                f"({files.innermost_cause(error)}); check the network and the disk, or give a folder"
            ) from error

    def require(self, alternatives: Iterable[str]) -> Path:
        names = sorted(alternatives, key=lambda file: not (self._folder / file).is_file())
        path = next(filter(None, map(self.fetch, names)), None)
        if path is None:
            raise files.lacks_file(f"{self._name} in PaddleNLP's model zoo", names[0], [])
        return path
