"""The CUDA custom ops. Their layouts are described in custom_ops/cuda.

Float32 tensors, matrices and the cache are on the GPU. Indices and settings stay on the host, where the ops
check them and then stage them through pinned memory.
"""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from predictor.errors import PredictorError
from predictor.ops.framework import paddle, share
from predictor.ops.interface import Cache, CacheShape, Matrix, MatrixShape, Tensor
from predictor.ops.native import FLOAT_STORAGE, HOST_IS_FULL, USE_LESS_MEMORY, NativeOps, run_custom_op


def _on_gpu(call: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Turns the GPU's failures, which Paddle reports at length and under several types, into one line."""
    try:
        return call(*arguments, **keywords)
    except (MemoryError, OSError, RuntimeError) as error:
        text = str(error)
        if isinstance(error, MemoryError) or "out of memory" in text.lower():
            cause = HOST_IS_FULL if HOST_IS_FULL in text else "the GPU is out of memory"
            raise PredictorError(f"{cause}; {USE_LESS_MEMORY}") from error
        if "CUDA failed" in text:
            cause = text[text.index("CUDA failed") :].splitlines()[0]
            raise PredictorError(f"{cause}; check the GPU with nvidia-smi, or use device cpu") from error
        raise


class CudaOps(NativeOps):
    device = "gpu"

    def __init__(self, library: ctypes.CDLL, name: str, place: Any) -> None:
        self.name = name
        self.threads = 1
        self._place = place
        self._read_free_memory = library.predictor_cuda_free_memory
        self._read_free_memory.restype = ctypes.c_char_p
        self._read_buffer: tuple[Tensor, Tensor] = (None, None)  # as given, and on the GPU

    def call(self, op: str, *arguments: Any) -> Any:
        return _on_gpu(run_custom_op, f"predictor_cuda_{op}", *arguments)

    def _empty(self, shape: Sequence[int], dtype: str) -> Tensor:
        return _on_gpu(paddle.empty, list(shape), dtype, device=self._place)

    def _upload(self, array: NDArray[Any]) -> Tensor:
        return _on_gpu(paddle.to_tensor, array, place=self._place)

    def describe(self) -> str:
        return f"gpu ({self.name})"

    def free_memory(self) -> int:
        paddle.device.cuda.empty_cache()  # or what an earlier model left in the pool would count as taken
        free = ctypes.c_size_t()
        if error := self._read_free_memory(ctypes.byref(free)):
            raise PredictorError(
                f"the GPU can't be used ({error.decode()}); check that nvidia-smi shows free memory and a "
                "CUDA version no older than nvcc's, or use device cpu"
            )
        return free.value

    def wait(self) -> None:
        # This op fetches its result, which comes after all earlier work on the stream.
        self.call("read_memory", self._empty((1, 64), "int32"))

    def tensor(self, array: NDArray[Any]) -> Tensor:
        array = np.ascontiguousarray(array)
        return self._upload(array) if array.dtype == np.float32 else share(array)

    def take_rows(self, x: Tensor, rows: Sequence[int]) -> Tensor:
        return self.call("take_rows", x, share(np.array(rows, np.int32)))[0]

    def new_matrices(self, shapes: Sequence[MatrixShape]) -> list[Matrix]:
        return [self._new_matrix(shape) for shape in shapes]

    def _new_matrix(self, shape: MatrixShape) -> Matrix:
        panels, blocks = self._tiling(shape)
        width = self.matrix_bytes(shape) // (panels * blocks)
        width //= np.dtype(FLOAT_STORAGE.get(shape.format, np.uint8)).itemsize
        dtype = shape.format if shape.format in FLOAT_STORAGE else "uint8"
        return Matrix(self._empty((panels, blocks, width), dtype), *shape)

    def new_cache(self, shape: CacheShape, blocks: int) -> Cache:
        return Cache(self._empty((blocks, *self._block_shape(shape)), shape.dtype), shape)

    def read_memory(self, buffer: Tensor) -> int:
        if self._read_buffer[0] is not buffer:  # so that a repeated call measures the GPU's memory alone
            self._read_buffer = (buffer, self._upload(buffer.numpy()))
        return super().read_memory(self._read_buffer[1])
