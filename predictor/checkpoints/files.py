"""The names of a model's files, and reading the small ones."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from predictor.errors import PredictorError, one_line
from predictor.files.reading import decode_text

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
JINJA_TEMPLATE = "chat_template.jinja"
JSON_TEMPLATE = "chat_template.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
PDPARAMS = "model_state.pdparams"
PDPARAMS_INDEX = "model_state.pdparams.index.json"
PEFT_CONFIG, PADDLENLP_LORA_CONFIG = "adapter_config.json", "lora_config.json"
PEFT_WEIGHTS = "adapter_model.safetensors"
ADDED_TOKENS = "added_tokens.json"
QUANTIZATION_CONFIGS = ("quantize_config.json", "quant_config.json")  # AutoGPTQ's and AutoAWQ's
VOCABULARY, MERGES = "vocab.json", "merges.txt"

# Alternatives, of which the first that a model has is used.
WEIGHT_FILES = (WEIGHTS, WEIGHTS_INDEX, PDPARAMS, PDPARAMS_INDEX)
TOKENIZER_FILES = (TOKENIZER, "sentencepiece.bpe.model", "tokenizer.model", VOCABULARY)

_MAX_TEXT_BYTES = 256 * 2**20  # the largest tokenizer.json files are about 35 MB
_LFS_POINTER = b"version https://git-lfs"
_OTHER_WEIGHT_SUFFIXES = (".bin", ".pth", ".pt", ".onnx", ".h5", ".msgpack")


def innermost_cause(error: BaseException) -> str:
    """Of a chain of errors, the first is the plainest."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return one_line(error)


def check_file(path: Path) -> None:
    """Refuse a file that is absent, unreadable, or only a Git LFS pointer."""
    try:
        if not path.is_file():
            raise PredictorError(f"{path} is missing; download or copy the whole model again")
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except OSError as error:
        raise PredictorError(f"cannot read {path}: {error.strerror}; check its permissions") from error
    if start == _LFS_POINTER:
        raise PredictorError(f"{path} is a Git LFS pointer, not the file; run `git lfs pull` in its folder")


def has_gguf_suffix(name: str) -> bool:
    return name.lower().endswith(".gguf")


def has_folder_weights(names: Iterable[str]) -> bool:
    """Whether any of the files is of a kind that a model's folder holds its weights in."""
    return any(name.endswith((".safetensors", ".pdparams")) for name in names)


def is_gguf(name: str) -> bool:
    """By its suffix, or by its first bytes, since Ollama names a file after its hash."""
    path = os.path.expanduser(name)
    if has_gguf_suffix(name):
        return not os.path.isdir(path)
    if not os.path.isfile(path):
        return False
    check_file(Path(path))
    with open(path, "rb") as file:
        return file.read(4) == b"GGUF"


def read_bytes(path: Path) -> bytes:
    check_file(path)
    if path.stat().st_size > _MAX_TEXT_BYTES:
        raise PredictorError(f"{path} is over {_MAX_TEXT_BYTES >> 20} MiB; check that it is the right file")
    return path.read_bytes()


def read_text(path: Path) -> str:
    return decode_text(read_bytes(path), str(path))


def read_json(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise PredictorError(
            f"{path} is not valid JSON ({one_line(error)}); mend it, or download it again"
        ) from error
    if not isinstance(value, dict):
        raise PredictorError(f"{path} does not hold a JSON object; mend it, or download it again")
    return value


def read_optional_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file. A broken link is a fault, not an absence."""
    return read_json(path) if path.exists() or path.is_symlink() else {}


def first_present(folder: Path, names: Iterable[str]) -> Path | None:
    """A broken link counts, so that it is reported."""
    return next((folder / name for name in names if os.path.lexists(folder / name)), None)


def weight_map(index: Path) -> dict[str, str]:
    """The file of each tensor that an index lists. They must lie beside it."""
    kind = "pdparams" if ".pdparams." in index.name else "safetensors"
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise PredictorError(f"{index} has no weight_map; download it again")
    for name in shards.values():
        if not isinstance(name, str) or not name.endswith(f".{kind}") or set(name) & set("/\\:\0\n"):
            raise PredictorError(
                f"{index} lists {name!r:.80}, which is not a {kind} file beside it; download it again"
            )
    return shards


def shard_names(index: Path) -> list[str]:
    return sorted(set(weight_map(index).values()))


def weight_files(first: Path) -> list[Path]:
    """The files that one of WEIGHT_FILES stands for."""
    return [first.parent / name for name in shard_names(first)] if first.suffix == ".json" else [first]


def has_whole_weights(folder: Path) -> bool:
    first = first_present(folder, WEIGHT_FILES)
    return first is not None and first.is_file() and all(map(os.path.isfile, weight_files(first)))


def damaged(path: Path, fault: str) -> PredictorError:
    return PredictorError(f"{path} is truncated or damaged ({fault}); delete it and download it again")


def adapter_as_model(name: object) -> PredictorError:
    return PredictorError(
        f"{name} is an adapter, not a model; give it as lora_path, beside the model that it adapts"
    )


def lacks_file(model: str, wanted: str, present: Iterable[str]) -> PredictorError:
    """The error for a model without an essential file, given the files it does have."""
    names = sorted(present)
    if wanted == TOKENIZER:
        return PredictorError(
            f"{model} has no {TOKENIZER}, SentencePiece model or {VOCABULARY}; "
            "copy the tokenizer's files from the original model"
        )
    if wanted in (CONFIG, WEIGHTS) and {PEFT_CONFIG, PADDLENLP_LORA_CONFIG} & set(names):
        return adapter_as_model(model)
    has_weights, ggufs = has_folder_weights(names), list(filter(has_gguf_suffix, names))
    if ggufs and not has_weights:
        example = min(ggufs, key=lambda name: ("mmproj" in name, "q8_0" not in name.lower()))
        return PredictorError(
            f"{model} has only GGUF weights; name one of its files, as in {model}/{example}"
        )
    if wanted == WEIGHTS and any(re.match(r"model.*[._-](tp|pp)\d\d", name) for name in names):
        return PredictorError(
            f"{model} has weights that are split for parallel training; merge them with PaddleNLP first"
        )
    own = [name for name in names if name.endswith(".safetensors")]
    if wanted == WEIGHTS and len(own) == 1 and set(QUANTIZATION_CONFIGS) & set(names):
        return PredictorError(
            f"{model} has its weights in {own[0]!r:.100}; in a local copy, rename that file to {WEIGHTS}"
        )
    for suffix in () if has_weights else _OTHER_WEIGHT_SUFFIXES:
        if any(name.endswith(suffix) and name != "training_args.bin" for name in names):
            return PredictorError(
                f"{model} has only {suffix} weights, which are not supported; "
                "use a copy of the model in safetensors, pdparams or GGUF format"
            )
    missing = f"{WEIGHTS} or {PDPARAMS}, whole or in shards" if wanted == WEIGHTS else wanted
    return PredictorError(f"{model} has no {missing}; give the folder or hub name of a whole model")
