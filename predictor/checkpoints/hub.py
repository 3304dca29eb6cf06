"""A hub name's place in the Hugging Face cache, with only the files that we read."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from huggingface_hub import constants

from predictor.checkpoints import files, paddlenlp_zoo
from predictor.checkpoints.hub_name import HubName
from predictor.checkpoints.naming import CheckConfig, CheckNames
from predictor.checkpoints.paddlenlp import standard_config
from predictor.checkpoints.quantized import settings as quantization
from predictor.checkpoints.quantized.names import unquantized_names
from predictor.checkpoints.snapshot import NoSuchModel, Snapshot, quiet_hub
from predictor.checkpoints.text_model import text_config
from predictor.errors import PredictorError

if TYPE_CHECKING:
    from predictor.checkpoints.gguf.file import GgufFile

# Where a model or an adapter has these, they complete or override its tokenizer_config.json.
_FURTHER_SETTINGS = (files.ADDED_TOKENS, files.JSON_TEMPLATE, files.JINJA_TEMPLATE, files.SPECIAL_TOKENS)


def fetch_model(
    name: HubName,
    revision: str | None,
    check_config: CheckConfig,
    check_names: CheckNames,
    check_gguf: Callable[["GgufFile"], object],
) -> Path:
    """A folder, or a GGUF file. The checks run before any weights are downloaded.

    The hub is asked only for files that the cache neither holds nor knows to be absent. With PaddleNLP
    installed, its cache comes first, and its zoo gets the names that the hub does not have.
    """
    may_be_zoo_name = not name.asks_for_gguf and paddlenlp_zoo.may_have(name.repository)
    if may_be_zoo_name and revision is None and (folder := paddlenlp_zoo.find_cached(name.repository)):
        return folder
    with quiet_hub():
        snapshot = Snapshot(name.repository, revision)
        try:
            if name.asks_for_gguf or _holds_only_gguf(snapshot):
                from predictor.checkpoints.gguf.download import fetch_gguf  # it needs the gguf package

                return fetch_gguf(snapshot, name, check_gguf)
            snapshot.require(files.CONFIG)
        except NoSuchModel as error:
            if constants.HF_HUB_OFFLINE or not may_be_zoo_name:
                raise
            refusal = error
        else:
            return _fetch_folder(snapshot, check_config, check_names)
        # Outside the handler, or the zoo's errors would have the hub's as their cause.
        if revision is not None:
            raise PredictorError(
                f"{refusal} (PaddleNLP's model zoo has no revisions; for it, leave out revision)"
            )
        return paddlenlp_zoo.download(name.repository, check_config, refusal)


def _holds_only_gguf(snapshot: Snapshot) -> bool:
    """By its weights: many such repositories have a config.json, whole or as a stub."""
    if files.has_folder_weights(snapshot.cached_files()):
        return False
    known = snapshot.known_files()
    names = snapshot.list_files() if known is None else known
    return not files.has_folder_weights(names) and any(map(files.has_gguf_suffix, names))


def _fetch_folder(snapshot: Snapshot, check_config: CheckConfig, check_names: CheckNames) -> Path:
    raw = files.read_json(snapshot.folder / files.CONFIG)
    may_lack_files = snapshot.went_online or not files.has_whole_weights(snapshot.folder)
    if may_lack_files and not (raw.get(quantization.KEY) or constants.HF_HUB_OFFLINE):
        snapshot.fetch_listed(files.QUANTIZATION_CONFIGS)
    raw = quantization.with_quantization(raw, snapshot.folder)
    config = text_config(standard_config(raw, snapshot.is_known_to_have_pdparams()))
    check_config(config)
    tokenizer = _fetch_first(snapshot, files.TOKENIZER_FILES)
    if tokenizer.name == files.VOCABULARY:
        snapshot.require(files.MERGES)
    # The weights come last, so that a run that fails before them leaves nothing that looks whole.
    _fetch_settings(snapshot, tokenizer.name)
    cached_first = sorted(files.WEIGHT_FILES, key=lambda file: not (snapshot.folder / file).is_file())
    first = _fetch_first(snapshot, cached_first)
    if first.name == files.WEIGHTS_INDEX and not files.has_whole_weights(snapshot.folder):
        names = files.weight_map(first).keys()
        if any(name.startswith("model.") for name in names):  # or else they may be in PaddleNLP's layout
            check_names(config, unquantized_names(names) if config.get(quantization.KEY) else names)
    for path in files.weight_files(first):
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


def _fetch_first(snapshot: Snapshot, alternatives: Sequence[str]) -> Path:
    return next(filter(None, map(snapshot.fetch, alternatives)), None) or snapshot.require(alternatives[0])


def _fetch_settings(snapshot: Snapshot, tokenizer: str) -> None:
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
