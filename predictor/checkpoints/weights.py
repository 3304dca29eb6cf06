"""Tensors in safetensors files, read a slice at a time."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from predictor.checkpoints.files import check_file, one_line
from predictor.checkpoints.stored_array import StoredArray
from predictor.errors import PredictorError

# safetensors asks numpy for "bfloat16" by name, which works once ml_dtypes is imported.
_DTYPES: dict[str, np.dtype[Any]] = {
    "F32": np.dtype(np.float32),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F16": np.dtype(np.float16),
}
_OTHER_DTYPES: dict[str, np.dtype[Any]] = {
    "U16": np.dtype(ml_dtypes.bfloat16),  # as Paddle hands it to numpy
    "F64": np.dtype(np.float64),
    "I64": np.dtype(np.int64),
    "I32": np.dtype(np.int32),
    "I8": np.dtype(np.int8),
    "U8": np.dtype(np.uint8),
    "BOOL": np.dtype(np.bool_),
}
_HASH_WHOLE_BELOW = 8 * 2**20
_SAMPLE_BYTES = 4096


class _Tensor(NamedTuple):
    file: Path
    shape: tuple[int, ...]
    stored_as: str


class SafetensorsWeights:
    """The tensors of one or more files, by name. No file stays open between calls."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._files = list(files)
        self._tensors: dict[str, _Tensor] = {}
        for file in self._files:
            with _open(file) as reader:
                names = reader.keys()
                for name in names:
                    view = reader.get_slice(name)
                    self._tensors[name] = _Tensor(file, tuple(view.get_shape()), view.get_dtype())

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def shape(self, name: str) -> tuple[int, ...]:
        return self._find(name).shape

    def dtype(self, name: str) -> str:
        """One of "float32", "bfloat16" and "float16"."""
        tensor = self._find(name)
        if tensor.stored_as not in _DTYPES:
            raise unsupported_type(name, tensor.file, tensor.stored_as)
        return _DTYPES[tensor.stored_as].name

    def read(self, name: str, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        """Rows start:stop of axis 0, as a C-contiguous copy in the stored type."""
        tensor, dtype = self._find(name), self.dtype(name)
        if not tensor.shape:
            raise PredictorError(f"{name} in {tensor.file} is a single number; download the model again")
        start, stop, _ = slice(start, stop).indices(tensor.shape[0])
        if start >= stop:
            return np.empty((0, *tensor.shape[1:]), dtype)
        # Mapped pages count as resident until the file is closed, so each read maps it afresh.
        with _open(tensor.file) as reader:
            return np.ascontiguousarray(reader.get_slice(name)[start:stop])

    def read_blocks(self, name: str, start: int = 0, stop: int | None = None) -> NDArray[np.uint8]:
        return self.read(name, start, stop).view(np.uint8)

    def fingerprint(self) -> str:
        """Covers small files whole; of large ones, the header and each tensor's start, middle and end."""
        digest = hashlib.sha256()
        for path in self._files:
            with path.open("rb", buffering=0) as file:
                if path.stat().st_size < _HASH_WHOLE_BELOW:
                    digest.update(file.readall())
                    continue
                # The library has checked this header, but does not tell where a tensor lies.
                header = file.read(int.from_bytes(file.read(8), "little"))
                digest.update(header)
                data_start = file.tell()
                spans = (v["data_offsets"] for k, v in json.loads(header).items() if k != "__metadata__")
                for begin, end in sorted(spans):
                    size = min(_SAMPLE_BYTES, end - begin)
                    for offset in sorted({begin, (begin + end - size) // 2, end - size}):
                        file.seek(data_start + offset)
                        digest.update(file.read(size))
        return digest.hexdigest()

    def _find(self, name: str) -> _Tensor:
        if name not in self._tensors:
            raise PredictorError(
                f"the weights in {self._files[0].parent} have no tensor {name}; "
                "check that they belong with its config.json and are in Hugging Face's layout"
            )
        return self._tensors[name]


def index_safetensors(path: Path) -> dict[str, StoredArray]:
    """Where each tensor of a file that PaddleNLP saved lies."""
    with _open(path), path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()
    header.pop("__metadata__", None)
    index = {}
    for name, entry in header.items():
        dtype = (_DTYPES | _OTHER_DTYPES).get(entry["dtype"])
        if dtype is None:
            raise unsupported_type(name, path, entry["dtype"])
        span = range(*(data_start + offset for offset in entry["data_offsets"]))
        index[name] = StoredArray(path, tuple(entry["shape"]), dtype, (span,))
    return index


def describe_safetensors(path: Path) -> tuple[list[str], str | None]:
    """The tensors' names, and the format that the metadata gives."""
    with _open(path) as reader:
        return list(reader.keys()), (reader.metadata() or {}).get("format")


def unsupported_type(name: str, file: Path, stored_as: str) -> PredictorError:
    return PredictorError(
        f"{name} in {file} is stored as {stored_as}, which is not supported; "
        "use float32, bfloat16 or float16 weights"
    )


def _open(file: Path) -> Any:
    """The library checks every size in the header against the file's own."""
    check_file(file)
    try:
        return safe_open(str(file), framework="np")
    except SafetensorError as error:
        raise PredictorError(
            f"{file} is truncated or damaged ({one_line(error)}); delete it and download it again"
        ) from error
    except (OSError, MemoryError) as error:
        raise PredictorError(
            f"cannot map {file} into memory ({one_line(error)}); check its disk and any `ulimit -v`"
        ) from error
