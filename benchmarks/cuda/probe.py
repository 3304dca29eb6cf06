"""The CUDA kernels on numpy arrays, through probe.cu."""

import ctypes
import weakref
from ctypes import c_bool, c_int, c_size_t, c_void_p

import numpy as np

# In the order of Format in custom_ops/common/weight_layout.h, with the bytes of 32 x 32 weights.
BLOCK_BYTES = {
    "float32": 4096,
    "bfloat16": 2048,
    "float16": 2048,
    "int8": 1088,
    "int6": 832,
    "int4": 576,
    "int1": 144,
}
EPSILON = 1e-5


class Matrix(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        *((name, c_int) for name in ("format", "panels", "blocks")),
        ("is_compact", c_bool),
    )


class Cache(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("is_half", c_bool),
        *((name, c_int) for name in ("blocks", "layers", "kv_heads", "block_pages", "padded_dim")),
    )


class DeviceArray:
    def __init__(self, probe, shape, dtype=np.float32):
        self.probe, self.shape, self.dtype = probe, shape, np.dtype(dtype)
        self.bytes = int(np.prod(shape)) * self.dtype.itemsize
        self._as_parameter_ = self.pointer = c_void_p()
        probe.call("allocate", ctypes.byref(self.pointer), c_size_t(self.bytes))
        weakref.finalize(self, probe.call, "free", self.pointer).atexit = False

    def numpy(self):
        host = np.empty(self.shape, self.dtype)
        self.probe.call("fetch", host, self, c_size_t(self.bytes))
        return host


def _argument(value):
    if isinstance(value, np.ndarray):
        assert value.flags.c_contiguous
        return c_void_p(value.ctypes.data)
    if isinstance(value, ctypes.Structure):
        return ctypes.byref(value)
    return ctypes.c_float(value) if isinstance(value, float) else value


def indices(values):
    return np.array(values, np.int32)


class Probe:
    def __init__(self, library):
        self.library = ctypes.CDLL(str(library))

    def bind(self, name, *arguments):
        """A call whose arguments are converted once. The caller keeps them alive."""
        function, converted = getattr(self.library, f"probe_{name}"), [_argument(a) for a in arguments]
        function.restype = ctypes.c_char_p

        def call():
            if error := function(*converted):
                raise RuntimeError(error.decode())

        return call

    def call(self, name, *arguments):
        self.bind(name, *arguments)()

    def upload(self, array):
        if array is None:
            return None
        copy = DeviceArray(self, array.shape, array.dtype)
        self.call("upload", copy, np.ascontiguousarray(array), c_size_t(copy.bytes))
        return copy

    def pack(self, weights, format):
        """From float32, or from the bytes of GGUF blocks."""
        is_gguf, shape = weights.dtype == np.uint8, weights.shape
        if is_gguf:
            shape = len(weights), shape[1] * 32 * 32 // BLOCK_BYTES[format]
        panels, blocks = (-(-size // 32) for size in shape)
        memory = DeviceArray(self, (panels, blocks, BLOCK_BYTES[format]), np.uint8)
        matrix = Matrix(memory.pointer, list(BLOCK_BYTES).index(format), panels, blocks)
        matrix.memory, (matrix.outputs, matrix.inputs) = memory, shape
        self.call("pack", weights, is_gguf, *shape, matrix)
        return matrix

    def embed(self, tokens, matrix):
        out = DeviceArray(self, (len(tokens), matrix.inputs))
        self.call("embed", indices(tokens), *out.shape, matrix, out)
        return out.numpy()

    def linear(self, x, matrix, norm=None, residual=None, gated=False, adapter=(None, None), bias=None):
        out = DeviceArray(self, (len(x), matrix.outputs // (1 + gated)))
        x, norm, residual, bias = map(self.upload, (x, norm, residual, bias))
        self.call(
            "linear", x, *x.shape, norm, EPSILON, matrix, residual, gated, out, out.shape[1], *adapter, bias
        )
        return out.numpy()

    def new_cache(self, dtype, blocks, layers, kv_heads, block_size, head_dim):
        """Full of NaN, so that reading a slot that was never written shows."""
        sizes, padded = (blocks, layers, kv_heads, block_size // 16), -(-head_dim // 16) * 16
        memory = self.upload(np.full((*sizes, 32, padded), np.nan, dtype))
        cache = Cache(memory.pointer, dtype == "float16", *sizes, padded)
        cache.memory = memory
        return cache

    def attention(
        self, qkv, frequencies, rows, tables, extras, cache, layer, heads, norms=(None, None), window=0
    ):
        head_dim = 2 * len(frequencies)
        out = DeviceArray(self, (len(rows), heads, head_dim))
        plan = indices(rows), len(rows), indices(tables), *tables.shape, indices(extras), len(extras)
        inputs = self.upload(qkv), self.upload(frequencies)
        variant = *map(self.upload, norms), EPSILON, window
        self.call("attention", *inputs, *plan, cache, layer, heads, head_dim, out, *variant)
        return out.numpy()

    def sample(self, logits, settings, tokens, biases, top_count, asked_width):
        out = np.empty((len(logits), 1 + 2 * top_count + asked_width, 3))
        request = np.array(settings, np.float64), indices(tokens), np.array(biases, np.float64)
        sizes = len(tokens), len(biases), top_count, asked_width
        self.call("sample", self.upload(logits), *logits.shape, *request, *sizes, out)
        return out
