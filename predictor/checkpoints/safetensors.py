"""Tensors in safetensors files, read a slice at a time."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from predictor.checkpoints.base import float_type, unsupported_type
from predictor.checkpoints.files import check_file, damaged
from predictor.checkpoints.fingerprint import weights_fingerprint
from predictor.checkpoints.stored_array import StoredArray
from predictor.errors import PredictorError, one_line

_DTYPES: dict[str, Any] = {
    "F32": np.float32,
    "BF16": ml_dtypes.bfloat16,
    "U16": ml_dtypes.bfloat16,  # as Paddle hands it to numpy
    "F16": np.float16,
    **{"F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E8M0": ml_dtypes.float8_e8m0fnu},  # FP8's codes and scales
    # A file may have these beside its weights, as masks and counters.
    **{"F64": np.float64, "I64": np.int64, "I32": np.int32, "I16": np.int16, "I8": np.int8},
    **{"U64": np.uint64, "U32": np.uint32, "U8": np.uint8, "BOOL": np.bool_},
}


class SafetensorsWeights:
    """The tensors of one or more files, by name. No file stays open between calls."""

    def __init__(self, paths: Sequence[Path], transposed: str | None = None) -> None:
        """`transposed` is a pattern for the names of those that are stored as [inputs, outputs]."""
        self._folder = paths[0].parent
        self.stored = {name: array for path in paths for name, array in index_safetensors(path).items()}
        for name in filter(re.compile(transposed).fullmatch, self.stored) if transposed else ():
            self.stored[name] = self.stored[name].transposed()

    def __contains__(self, name: object) -> bool:
        return name in self.stored

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def stored_name(self, name: str) -> str:
        return name

    def shape(self, name: str) -> tuple[int, ...]:
        return self._find(name).shape

    def dtype(self, name: str) -> str:
        return float_type(name, self._find(name))

    def read(self, name: str, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        array = self._find(name)
        float_type(name, array)
        if not array.shape:
            raise PredictorError(f"{name} in {array.file} is a single number; download the model again")
        return array.as_matrix().read(start, stop)

    def read_blocks(self, name: str, start: int = 0, stop: int | None = None) -> NDArray[np.uint8]:
        return self.read(name, start, stop).view(np.uint8)

    def fingerprint(self) -> str:
        return weights_fingerprint(self.stored)

    def _find(self, name: str) -> StoredArray:
        if name not in self.stored:
            raise PredictorError(
                f"the weights in {self._folder} have no tensor {name}; "
                "check that they belong with its config.json and are in Hugging Face's layout"
            )
        return self.stored[name]


def index_safetensors(path: Path) -> dict[str, StoredArray]:
    """Where each tensor lies. The library checks the header, but does not tell that."""
    with _open(path), path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()
    header.pop("__metadata__", None)
    index = {}
    for name, entry in header.items():
        if not isinstance(entry, dict) or not isinstance(entry["dtype"], str):  # the library is laxer
            raise damaged(path, f"{name!r:.80} is malformed")
        if entry["dtype"] not in _DTYPES:
            raise unsupported_type(name, path, entry["dtype"])
        span = range(*(data_start + offset for offset in entry["data_offsets"]))
        index[name] = StoredArray(path, tuple(entry["shape"]), np.dtype(_DTYPES[entry["dtype"]]), (span,))
    return index


def describe_safetensors(path: Path) -> tuple[list[str], str | None]:
    """The tensors' names, and the format that the metadata gives."""
    with _open(path) as reader:
        return list(reader.keys()), (reader.metadata() or {}).get("format")


def _open(file: Path) -> Any:
    """The library checks every size in the header against the file's own."""
    check_file(file)
    try:
        return safe_open(str(file), framework="np")
    except SafetensorError as error:
        raise damaged(file, one_line(error)) from error
    except (OSError, MemoryError) as error:
        raise PredictorError(
            f"cannot map {file} into memory ({one_line(error)}); check its disk and any `ulimit -v`"
        ) from error
