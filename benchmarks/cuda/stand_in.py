"""Paddle's part, holding tensors and calling the ops, where there is no Paddle. bare/ is the C++ half."""

import contextlib
import ctypes
import math
import struct
import weakref
from array import array
from collections import defaultdict
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from operator import attrgetter

import numpy as np

from predictor.ops.cuda import CudaOps
from predictor.ops.loading import instruction_sets_in
from predictor.ops.native import NativeOps

# As DataType in bare/bindings/paddle.h. uint16 is bfloat16.
DTYPES = [np.dtype(name) for name in ("float32", "float16", "uint16", "float64", "int32", "uint8")]


class View(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("type", c_int),
        ("is_gpu", c_int),
        ("rank", c_int64),
        ("sizes", c_int64 * 6),
    )


class Controls(ctypes.Structure):
    """Of the emulation, as in tests/cuda/emulation/block.h."""

    _fields_ = tuple(
        (name, c_int64)
        for name in (
            "is_reversed",
            "is_deferred",
            "is_hopper",
            "multiprocessors",
            "shared_bytes",
            "free_bytes",
            "allocations",
            "synchronisations",
            "fetched_bytes",
        )
    )

    @classmethod
    def of(cls, library):
        return cls.in_dll(library, "emulation_controls")


class Tensor:
    def __init__(self, address, shape, dtype, is_gpu, read):
        self.shape, self.numpy = list(shape), read
        self._view = View(address, DTYPES.index(dtype), is_gpu, len(shape), tuple(shape))
        self.word = ctypes.addressof(self._view)

    def item(self):
        return self.numpy().item()


def _words(value):
    if isinstance(value, list):
        return [
            len(value),
            *(map(attrgetter("word"), value) if value and isinstance(value[0], Tensor) else value),
        ]
    if isinstance(value, float):
        return struct.unpack("q", struct.pack("d", value))
    return [getattr(value, "word", value) or 0]


class StandIn:
    """A Framework, and for the CUDA library a GpuMemory."""

    def __init__(self, path):
        self.library = ctypes.CDLL(str(path))
        self._unused = defaultdict(
            list
        )  # GPU memory by size. There is one stream, so it can be reused at once
        self._made = []
        self._allocate = ctypes.CFUNCTYPE(c_void_p, ctypes.POINTER(View))(self._make)

    def _call(self, name, *arguments, cause="CUDA failed in the proof's own call: "):
        function = getattr(self.library, f"bare_{name}")
        function.restype = c_char_p
        if error := function(*arguments):
            raise OSError(cause + error.decode())

    def _make(self, wanted):
        view = wanted.contents
        shape, dtype = view.sizes[: view.rank], DTYPES[view.type]
        with contextlib.suppress(MemoryError, OSError):
            self._made.append(self.empty(shape, dtype) if view.is_gpu else self.share(np.empty(shape, dtype)))
            return self._made[-1].word
        return None

    def run_custom_op(self, name, *arguments):
        words = array("q", [word for argument in arguments for word in _words(argument)])
        try:
            self._call("run", name.encode(), c_void_p(words.buffer_info()[0]), self._allocate, cause="")
            return self._made
        finally:
            self._made = []

    def share(self, values):
        return Tensor(values.ctypes.data, values.shape, values.dtype, False, values.copy)

    def empty(self, shape, dtype):
        dtype = np.dtype("uint16" if isinstance(dtype, str) and dtype == "bfloat16" else dtype)
        size = math.prod(shape) * dtype.itemsize
        unused = self._unused[size]
        address = unused.pop() if unused else c_void_p()
        if not address:
            self._call("allocate", ctypes.byref(address), c_size_t(size))

        def read():
            values = np.empty(shape, dtype)
            self._call("copy", c_void_p(values.ctypes.data), address, c_size_t(size), False)
            return values

        tensor = Tensor(address, shape, dtype, True, read)
        weakref.finalize(tensor, unused.append, address)
        return tensor

    def upload(self, values):
        tensor = self.empty(values.shape, values.dtype)
        self._call(
            "copy", c_void_p(tensor._view.data), c_void_p(values.ctypes.data), c_size_t(values.nbytes), True
        )
        return tensor

    def release_unused(self):
        for unused in list(self._unused.values()):
            while unused:
                self._call("free", unused.pop())

    def wait(self):
        self._call("wait")


def cpu_ops(path):
    stand_in = StandIn(path)
    names = instruction_sets_in(stand_in.library)
    return NativeOps(stand_in, names[-1], len(names) - 1, 1)


def cuda_ops(stand_in, name):
    return CudaOps(stand_in, stand_in, stand_in.library, name)
