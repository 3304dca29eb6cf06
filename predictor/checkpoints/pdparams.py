"""Paddle's .pdparams files: a pickled dictionary of numpy arrays.

Python's unpickler calls whatever a file names, and numpy trusts what it is handed. This one imports and
calls nothing. It only notes where each array's bytes lie, so they can be read a slice at a time.
"""

import math
import os
import pickle
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np

from predictor.checkpoints.files import check_file
from predictor.checkpoints.stored_array import Piece, StoredArray
from predictor.errors import PredictorError

_MAX_OPCODES = 4_000_000  # a tensor takes about 25
_MAX_AXES = 8
_SPLIT_TENSORS = "UnpackBigParamInfor@@"
_DTYPES = {code: np.dtype(code) for code in ("f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "b1")}
_DTYPES["u2"] = np.dtype(ml_dtypes.bfloat16)  # Paddle has no uint16, and hands bfloat16 to numpy as that

_NUMBERS = {pickle.BININT: "<i", pickle.BININT1: "<B", pickle.BININT2: "<H", pickle.BINFLOAT: ">d"}
_TEXTS = {pickle.SHORT_BINUNICODE: "<B", pickle.BINUNICODE: "<I", pickle.BINUNICODE8: "<Q"}
_BYTES = {pickle.SHORT_BINBYTES: "<B", pickle.BINBYTES: "<I", pickle.BINBYTES8: "<Q"}
_PUTS = {pickle.BINPUT: "<B", pickle.LONG_BINPUT: "<I"}
_GETS = {pickle.BINGET: "<B", pickle.LONG_BINGET: "<I"}
_IGNORED = {pickle.PROTO: "<B", pickle.FRAME: "<Q"}
_TUPLES = {pickle.EMPTY_TUPLE: 0, pickle.TUPLE1: 1, pickle.TUPLE2: 2, pickle.TUPLE3: 3}
_CONSTANTS = {pickle.NONE: None, pickle.NEWTRUE: True, pickle.NEWFALSE: False}
_ADMITTED = {
    *("numpy.core.multiarray._reconstruct", "numpy._core.multiarray._reconstruct"),
    *("numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar"),
    *("numpy.ndarray", "numpy.dtype", "collections.OrderedDict", "_codecs.encode"),
    *("builtins.tuple", "__builtin__.tuple", "builtins.bytes", "__builtin__.bytes"),
}


def index_pdparams(path: Path) -> dict[str, StoredArray]:
    """Where each array lies. Other entries, such as Paddle's table of parameter names, are left out."""
    check_file(path)
    try:
        with path.open("rb") as file:
            entries = _Unpickler(file, path).load()
        index = {name: array for name, value in entries.items() if (array := _as_array(value, path))}
        for name, split in entries.get(_SPLIT_TENSORS, {}).items():
            index[name] = _join([index.pop(part) for part in split["slices"]], split["OriginShape"])
        if sum(array.nbytes for array in set(index.values())) > path.stat().st_size:
            raise ValueError("the arrays are larger than the file")
    except PredictorError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise PredictorError(
            f"{path} is truncated, damaged or not a pdparams file; delete it and download it again"
        ) from error
    return index


@dataclass(eq=False)
class _Object:
    """Stands in for what the pickle would have built."""

    kind: str
    arguments: Any = None
    state: Any = None


class _Unpickler:
    """The opcodes of protocols 2 to 4 that a dictionary of arrays uses."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file, self._path = file, path
        self._size = os.fstat(file.fileno()).st_size
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def load(self) -> Any:
        for _ in range(_MAX_OPCODES):
            opcode = self._read(1)
            if opcode == pickle.STOP:
                return self._stack.pop()
            if not self._change(opcode):
                self._stack.append(self._value(opcode))
        raise ValueError("too many opcodes")

    def _change(self, opcode: bytes) -> bool:
        """False for an opcode that makes a value instead."""
        if opcode in _IGNORED:
            self._number(_IGNORED[opcode])
        elif opcode == pickle.MARK:
            self._marks.append(len(self._stack))
        elif opcode == pickle.MEMOIZE:
            self._memo[len(self._memo)] = self._stack[-1]
        elif opcode in _PUTS:
            self._memo[self._number(_PUTS[opcode])] = self._stack[-1]
        elif opcode in (pickle.APPEND, pickle.APPENDS):
            items = self._pop(1) if opcode == pickle.APPEND else self._pop_marked()
            self._stack[-1].extend(items)
        elif opcode in (pickle.SETITEM, pickle.SETITEMS):
            items = self._pop(2) if opcode == pickle.SETITEM else self._pop_marked()
            pairs = zip(items[::2], items[1::2], strict=True)
            self._stack[-1].update((key, value) for key, value in pairs if isinstance(key, str))
        elif opcode == pickle.BUILD:
            state = self._stack.pop()
            if isinstance(self._stack[-1], _Object):
                self._stack[-1].state = state
        else:
            return False
        return True

    def _value(self, opcode: bytes) -> Any:
        if opcode in _CONSTANTS:
            return _CONSTANTS[opcode]
        if opcode in _NUMBERS:
            return self._number(_NUMBERS[opcode])
        if opcode == pickle.LONG1:
            return int.from_bytes(self._read(self._number("<B")), "little", signed=True)
        if opcode in _TEXTS:
            return self._read(self._number(_TEXTS[opcode])).decode()
        if opcode in _BYTES:
            span = self._ahead(self._number(_BYTES[opcode]))
            self._file.seek(span.stop)
            return span
        if opcode in _GETS:
            return self._memo[self._number(_GETS[opcode])]
        if opcode in _TUPLES:
            return tuple(self._pop(_TUPLES[opcode]))
        if opcode == pickle.TUPLE:
            return tuple(self._pop_marked())
        if opcode in (pickle.EMPTY_DICT, pickle.EMPTY_LIST):
            return {} if opcode == pickle.EMPTY_DICT else []
        if opcode == pickle.GLOBAL:
            return self._admit([self._file.readline(200).decode().rstrip("\n") for _ in range(2)])
        if opcode == pickle.STACK_GLOBAL:
            return self._admit(self._pop(2))
        if opcode == pickle.REDUCE:
            return _call(*self._pop(2))
        raise ValueError(f"opcode {opcode!r}")

    def _admit(self, parts: list[str]) -> _Object:
        name = ".".join(parts)
        if name not in _ADMITTED:
            raise PredictorError(
                f"{self._path} holds {name!r:.80}, which is not an array and could run code; "
                "use a file that paddle.save wrote from a state_dict"
            )
        return _Object(parts[1])

    def _ahead(self, length: int) -> range:
        start = self._file.tell()
        if length > self._size - start:
            raise ValueError("the file ends early")
        return range(start, start + length)

    def _read(self, length: int) -> bytes:
        return self._file.read(len(self._ahead(length)))

    def _number(self, layout: str) -> Any:
        return struct.unpack(layout, self._read(struct.calcsize(layout)))[0]

    def _pop(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _pop_marked(self) -> list[Any]:
        return self._pop(len(self._stack) - self._marks.pop())


def _call(function: _Object, arguments: tuple[Any, ...]) -> Any:
    if function.kind == "OrderedDict":
        return {}
    if function.kind in ("tuple", "encode"):  # a (name, array) pair; bytes as Latin-1 text
        return arguments[0]
    return "" if function.kind == "bytes" else _Object(function.kind, arguments)


def _as_array(value: Any, path: Path) -> StoredArray | None:
    if isinstance(value, tuple) and len(value) == 2:  # a tensor outside a state_dict comes with its name
        value = value[1]
    if not isinstance(value, _Object) or value.kind != "_reconstruct":
        return None
    _, shape, dtype, column_major, data = value.state
    code, byte_order = dtype.arguments[0], dtype.state[1]
    if not isinstance(code, str):
        raise TypeError("a type's name is not text")
    if code not in _DTYPES or byte_order == ">":
        raise PredictorError(
            f"{path} holds an array of type {code!r:.20}, not of little-endian numbers; "
            "use a file that paddle.save wrote from a state_dict"
        )
    return _checked(path, shape, _DTYPES[code], (data,), bool(column_major))


def _join(parts: list[StoredArray], shape: Any) -> StoredArray:
    """Under protocols 2 and 3, Paddle flattens a tensor of over 1 GiB and saves it in parts."""
    pieces = tuple(piece for part in parts for piece in part.pieces)
    return _checked(parts[0].file, shape, parts[0].dtype, pieces, column_major=False)


def _checked(
    path: Path, shape: Any, dtype: np.dtype[Any], pieces: tuple[Piece, ...], column_major: bool
) -> StoredArray:
    if len(shape) > _MAX_AXES or not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError("not a shape")
    if math.prod(size or 1 for size in shape) >= 2**48:
        raise ValueError("too large a shape")
    for piece in pieces:
        if not isinstance(piece, range):
            piece.encode("latin-1")
    array = StoredArray(path, tuple(shape), dtype, pieces, column_major)
    if array.nbytes != sum(map(len, pieces)):
        raise ValueError("the shape does not match the data")
    return array
