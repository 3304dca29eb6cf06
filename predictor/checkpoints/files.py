"""The names of a model's files, and reading the small ones."""

import codecs
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from predictor.errors import PredictorError

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
JINJA_TEMPLATE = "chat_template.jinja"
JSON_TEMPLATE = "chat_template.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"

_MAX_TEXT_BYTES = 256 * 2**20  # the largest tokenizer.json files are about 35 MB
_LFS_POINTER = b"version https://git-lfs"
_OTHER_WEIGHT_SUFFIXES = (".gguf", ".pdparams", ".bin", ".pth", ".pt", ".onnx", ".h5", ".msgpack")


def one_line(error: BaseException) -> str:
    """Another library's error, fit to quote inside one of ours."""
    return " ".join(str(error).split())[:300] or type(error).__name__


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


def read_text(path: Path) -> str:
    """UTF-8 with or without a BOM, or UTF-16 with one."""
    check_file(path)
    if path.stat().st_size > _MAX_TEXT_BYTES:
        raise PredictorError(f"{path} is over {_MAX_TEXT_BYTES >> 20} MiB; check that it is the right file")
    data = path.read_bytes()
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise PredictorError(f"{path} is not UTF-8 text; save it as UTF-8, or download it again") from error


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


def shard_names(index: Path) -> list[str]:
    """The weight files that an index lists. They must lie beside it."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise PredictorError(f"{index} has no weight_map; download it again")
    for name in weight_map.values():
        if not isinstance(name, str) or not name.endswith(".safetensors") or set(name) & set("/\\:\0\n"):
            raise PredictorError(
                f"{index} lists {name!r:.80}, which is not a safetensors file beside it; download it again"
            )
    return sorted(set(weight_map.values()))


def lacks_file(model: str, wanted: str, present: Iterable[str]) -> PredictorError:
    """The error for a model without one of its three essential files, given the files it does have."""
    names = list(present)
    if wanted == TOKENIZER:
        return PredictorError(
            f"{model} has no {TOKENIZER}; copy it from the original model, "
            "or write it with transformers' AutoTokenizer and save_pretrained"
        )
    if not any(name.endswith(".safetensors") for name in names):
        for suffix in _OTHER_WEIGHT_SUFFIXES:
            if any(name.endswith(suffix) and name != "training_args.bin" for name in names):
                return PredictorError(
                    f"{model} has only {suffix} weights, which are not supported; "
                    "use a copy of the model in Hugging Face's safetensors format"
                )
    missing = f"{WEIGHTS} or {WEIGHTS_INDEX}" if wanted == WEIGHTS else wanted
    return PredictorError(f"{model} has no {missing}; give the folder or hub name of a whole model")
