"""The header of one GGUF file: its metadata, and where each tensor lies.

The `gguf` package's reader makes several numpy views for every string, which takes seconds for one
vocabulary, and it trusts the header's counts. So the header is walked here, with the package's tables.
"""

import math
import os
import struct
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from predictor.checkpoints.files import check_file, damaged
from predictor.checkpoints.stored_array import StoredArray
from predictor.errors import PredictorError
from predictor.installation import extra_command

try:
    from gguf.constants import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGUFValueType
except ImportError as error:
    raise PredictorError(f"a GGUF file needs the gguf package; run {extra_command('gguf')}") from error

# The largest vocabularies make headers of about 15 MB, with about a million values.
MAX_HEADER_BYTES = 2**27
MAX_VALUES = 2**22
MAX_ENTRIES = 2**16  # of metadata, and of tensors
_MAX_NESTING = 4
_MAX_DIMENSIONS = 4
_VERSIONS = (2, 3)
LONG_TERNARY = "Q2_0 in blocks of 128"
# Each kind's name, and the weights and bytes of its block. Q2_0 is newer than the package.
_KINDS = {42: ("Q2_0", 64, 18)} | {int(kind): (kind.name, *sizes) for kind, sizes in GGML_QUANT_SIZES.items()}
_NUMBERS = {
    GGUFValueType.UINT8: "<u1",
    GGUFValueType.INT8: "<i1",
    GGUFValueType.UINT16: "<u2",
    GGUFValueType.INT16: "<i2",
    GGUFValueType.UINT32: "<u4",
    GGUFValueType.INT32: "<i4",
    GGUFValueType.UINT64: "<u8",
    GGUFValueType.INT64: "<i8",
    GGUFValueType.FLOAT32: "<f4",
    GGUFValueType.FLOAT64: "<f8",
    GGUFValueType.BOOL: "?",
}


class StoredTensor(NamedTuple):
    path: Path
    kind: str
    shape: tuple[int, ...]  # in numpy's order, which is the reverse of the file's
    offset: int
    size: int

    @property
    def data(self) -> StoredArray:
        """Its bytes."""
        span = range(self.offset, self.offset + self.size)
        return StoredArray(self.path, (self.size,), np.dtype(np.uint8), (span,))


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]
    size: int


def read_header(path: Path) -> Header:
    check_file(path)
    try:
        with path.open("rb") as file:
            return parse_header(path, file.read, os.fstat(file.fileno()).st_size)
    except OSError as error:
        raise PredictorError(f"cannot read {path}: {error.strerror}; check its disk") from error


def parse_header(path: Path, read: Callable[[int], bytes], file_size: int) -> Header:
    """`read` gives the next bytes of the file, from its start."""
    return _Parser(path, read, file_size).header()


def _with_ternary_sizes(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Prism's older files have Q2_0's number on blocks of 128 weights in 34 bytes. Only the offsets tell."""
    in_order = sorted(tensors.values(), key=lambda own: own.offset)
    spaces = [(own, after.offset - own.offset) for own, after in pairwise(in_order) if own.kind == "Q2_0"]
    if not any(space < own.size for own, space in spaces):
        return tensors
    return {
        name: own._replace(kind=LONG_TERNARY, size=own.size // 36 * 34)
        if own.kind == "Q2_0" and own.shape[-1] % 128 == 0
        else own
        for name, own in tensors.items()
    }


class _Parser:
    def __init__(self, path: Path, read: Callable[[int], bytes], file_size: int) -> None:
        self._path, self._read, self._file_size = path, read, file_size
        self._end = min(self._file_size, MAX_HEADER_BYTES)
        self._position = self._values_read = 0

    def header(self) -> Header:
        self._check_signature()
        tensor_count, key_count = struct.unpack("<QQ", self._take(16))
        if max(tensor_count, key_count) > MAX_ENTRIES:
            raise damaged(self._path, f"its header lists over {MAX_ENTRIES} tensors or settings")
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            key = self._new_name(metadata)
            metadata[key] = self._values(self._integer(4), 1, depth=0)[0]
        tensors: dict[str, StoredTensor] = {}
        for _ in range(tensor_count):
            name = self._new_name(tensors)
            tensors[name] = self._tensor(name)
        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
            raise damaged(self._path, f"general.alignment is {alignment!r:.40}")
        return Header(metadata, self._placed(_with_ternary_sizes(tensors), alignment), self._position)

    def _check_signature(self) -> None:
        if not b"GGUF".startswith(self._take(min(4, self._file_size))):
            raise PredictorError(
                f"{self._path} is not a GGUF file, as it does not start with GGUF; download it again"
            )
        version = self._take(4)
        if int.from_bytes(version, "big") in _VERSIONS:
            raise PredictorError(
                f"{self._path} is big-endian, which is not supported; "
                "use a little-endian copy, or convert it with gguf-convert-endian"
            )
        if (number := int.from_bytes(version, "little")) not in _VERSIONS:
            raise PredictorError(
                f"{self._path} is GGUF version {number}, which is not supported; use a file of version 2 or 3"
            )

    def _tensor(self, name: str) -> StoredTensor:
        rank = self._integer(4)
        if not 1 <= rank <= _MAX_DIMENSIONS:
            raise damaged(self._path, f"{name!r:.80} has {rank} dimensions")
        shape = struct.unpack(f"<{rank}Q", self._take(8 * rank))[::-1]
        code, offset = self._integer(4), self._integer(8)
        if code not in _KINDS:
            raise PredictorError(
                f"{name!r:.80} in {self._path} is of tensor kind {code}, which the gguf package does not "
                "know; use another quantization of the model, such as Q8_0 or Q4_0"
            )
        kind, block_weights, block_bytes = _KINDS[code]
        if 0 in shape or shape[-1] % block_weights:
            raise damaged(self._path, f"{name!r:.80} is {kind} with shape {list(shape)}")
        return StoredTensor(self._path, kind, shape, offset, math.prod(shape) // block_weights * block_bytes)

    def _placed(self, tensors: dict[str, StoredTensor], alignment: int) -> dict[str, StoredTensor]:
        """Offsets from the start of the file. No two tensors share a byte, so together they fit in it."""
        data_start, end = self._position + -self._position % alignment, 0
        for name, tensor in sorted(tensors.items(), key=lambda item: item[1].offset):
            if tensor.offset < end or tensor.offset % alignment:
                raise damaged(self._path, f"{name!r:.80} is misplaced")
            end = tensor.offset + tensor.size
        if tensors and data_start + end > self._file_size:
            raise damaged(
                self._path, f"it has {self._file_size} bytes, and its tensors need {data_start + end}"
            )
        return {name: tensor._replace(offset=data_start + tensor.offset) for name, tensor in tensors.items()}

    def _values(self, kind: int, count: int, depth: int) -> list[Any]:
        self._values_read += count
        if self._values_read > MAX_VALUES:
            raise damaged(self._path, f"its header lists over {MAX_VALUES} values")
        if kind == GGUFValueType.STRING:
            return [self._string() for _ in range(count)]
        if kind == GGUFValueType.ARRAY:
            if depth == _MAX_NESTING:
                raise damaged(self._path, f"its header nests lists over {_MAX_NESTING} deep")
            return [self._values(self._integer(4), self._integer(8), depth + 1) for _ in range(count)]
        if kind not in _NUMBERS:
            raise damaged(self._path, f"its header has a value of unknown type {kind}")
        dtype = np.dtype(_NUMBERS[GGUFValueType(kind)])
        values: list[Any] = np.frombuffer(self._take(count * dtype.itemsize), dtype).tolist()
        return values

    def _new_name(self, taken: dict[str, Any]) -> str:
        name = self._string()
        if name in taken:
            raise damaged(self._path, f"its header lists {name!r:.80} twice")
        return name

    def _string(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")

    def _integer(self, size: int) -> int:
        return int.from_bytes(self._take(size), "little")

    def _take(self, size: int) -> bytes:
        self._position += size
        if self._position > self._end:
            limit = "the end of the file" if self._end == self._file_size else f"{MAX_HEADER_BYTES >> 20} MiB"
            raise damaged(self._path, f"its header runs past {limit}")
        return self._read(size)
