"""How a model's own files say that it should generate: its end tokens and sampling settings."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from predictor.arguments import MAX_TOKENS, REQUEST_OPTIONS
from predictor.checkpoints import files
from predictor.checkpoints.text_model import text_config
from predictor.errors import PredictorError

# These keys of generation_config.json are fields of GenerationSettings too.
_SHARED_NAMES = (
    *("temperature", "top_k", "top_p", "min_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
_STRATEGIES = {True: "sampling", False: "greedy_search"}  # by do_sample
_GGUF_NAMES = {
    "general.sampling.temp": "temperature",
    "general.sampling.top_k": "top_k",
    "general.sampling.top_p": "top_p",
    "general.sampling.min_p": "min_p",
    "general.sampling.penalty_repeat": "repetition_penalty",
    "general.sampling.penalty_last_n": "penalty_window",
}
_FOR_MINUS_ONE = {"top_k": 0, "penalty_window": MAX_TOKENS}  # other engines' way to say "no limit"


def end_tokens(folder: Path) -> frozenset[int]:
    """generation_config.json's, or else config.json's, or else those of the text model within it."""
    for path in (folder / files.GENERATION_CONFIG, folder / files.CONFIG):
        settings = files.read_optional_json(path)
        if (value := settings.get("eos_token_id")) is None:
            value = text_config(settings).get("eos_token_id")
        ids = [] if value is None else value if isinstance(value, list) else [value]
        if not all(type(token) is int for token in ids):
            raise PredictorError(
                f"eos_token_id in {path} is {value!r:.60}; it must be a token id or a list of them"
            )
        if found := frozenset(token for token in ids if token >= 0):  # some converters write -1 for "none"
            return found
    return frozenset()


def folder_sampling(folder: Path) -> dict[str, Any]:
    """As in transformers, config.json counts only where there is no generation_config.json."""
    path = folder / files.GENERATION_CONFIG
    path = path if os.path.lexists(path) else folder / files.CONFIG
    settings = files.read_optional_json(path)
    sampling = _checked({name: name for name in _SHARED_NAMES}, settings, path)
    if (samples := settings.get("do_sample")) is not None:
        if samples not in (True, False):
            raise PredictorError(f"do_sample in {path} is {samples!r:.60}; it must be true or false")
        sampling["decode_strategy"] = _STRATEGIES[samples]
    elif settings.get("decode_strategy") in _STRATEGIES.values():  # PaddleNLP's key
        sampling["decode_strategy"] = settings["decode_strategy"]
    return sampling


def gguf_sampling(metadata: Mapping[str, Any], path: Path) -> dict[str, Any]:
    values = {key: metadata.get(key) for key in _GGUF_NAMES}
    with np.errstate(over="ignore"):  # the 0.7 that was meant, and not its float32
        meant = {key: float(str(np.float32(v))) for key, v in values.items() if isinstance(v, float)}
    return _checked(_GGUF_NAMES, values | meant, path)


def _checked(names: Mapping[str, str], settings: Mapping[str, Any], path: Path) -> dict[str, Any]:
    sampling = {}
    for key, name in names.items():
        if (value := settings.get(key)) is not None:
            value = int(value) if isinstance(value, float) and value.is_integer() else value
            value = _FOR_MINUS_ONE.get(name, value) if value == -1 else value
            try:
                sampling[name] = REQUEST_OPTIONS[name].checked(key, value)
            except PredictorError as error:
                raise PredictorError(f"in {path}, {error}") from error
    return sampling
