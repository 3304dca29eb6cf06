"""The CUDA custom ops. Their layouts are described in custom_ops/cuda.

Float32 tensors, matrices and the cache are on the GPU. Indices and settings stay on the host, where the ops
check them and then stage them through pinned memory.
"""

import ctypes
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from predictor.errors import PredictorError
from predictor.ops.formats import FROM_FLOATS, LAYOUTS
from predictor.ops.interface import Framework, GpuMemory
from predictor.ops.native import FLOAT_STORAGE, HOST_IS_FULL, USE_LESS_MEMORY, NativeOps
from predictor.ops.operands import (
    GROUP,
    PANEL,
    Cache,
    CacheShape,
    Matrix,
    MatrixShape,
    Tensor,
    round_up,
)


def summary_of(error: Exception) -> str:
    """One short line. Paddle's message may start with a C++ traceback."""
    return " ".join(str(error).rpartition("Error Message Summary:")[2].split()).strip("- ")[:200]


def _on_gpu(call: Callable[..., Any], *arguments: Any) -> Any:
    """Turns the GPU's failures, which Paddle reports at length and under several types, into one line."""
    try:
        return call(*arguments)
    except (MemoryError, OSError, RuntimeError) as error:
        text = str(error)
        if isinstance(error, MemoryError) or "out of memory" in text.lower():
            cause = HOST_IS_FULL if HOST_IS_FULL in text else "the GPU is out of memory"
            raise PredictorError(f"{cause}; {USE_LESS_MEMORY}") from error
        if found := re.search("CUDA (failed|error).*", text):  # ours, or Paddle's
            raise PredictorError(f"{found[0]}; check the GPU with nvidia-smi, or use device cpu") from error
        raise


class CudaOps(NativeOps):
    device = "gpu"
    prefill_chunk_size = 2048
    free_draft_rows = 15  # with the committed token, a tile of 16

    def __init__(self, framework: Framework, memory: GpuMemory, library: ctypes.CDLL, name: str) -> None:
        super().__init__(framework, name, 0, 1)
        self._memory = memory
        self._read_free_memory = library.predictor_cuda_free_memory
        self._read_free_memory.restype = ctypes.c_char_p
        self._read_buffer: tuple[Tensor, Tensor] = (None, None)  # as given, and on the GPU

    def call(self, op: str, *arguments: Any) -> Any:
        return _on_gpu(self._framework.run_custom_op, f"predictor_cuda_{op}", *arguments)

    def _empty(self, shape: Sequence[int], dtype: str) -> Tensor:
        return _on_gpu(self._memory.empty, shape, dtype)

    def _upload(self, array: NDArray[Any]) -> Tensor:
        return _on_gpu(self._memory.upload, array)

    def describe(self) -> str:
        return f"gpu ({self.name})"

    def free_memory(self) -> int:
        _on_gpu(self._memory.release_unused)  # or what an earlier model left there would count as taken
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
        return self._upload(array) if array.dtype == np.float32 else self._share(array)

    @staticmethod
    def _tiling(shape: MatrixShape) -> tuple[int, int]:
        unit = 128 if LAYOUTS[shape.format].bits > 4 else 256
        return round_up(shape.outputs, 2 * PANEL) // PANEL, round_up(shape.inputs, unit) // GROUP

    @staticmethod
    def _strip_bytes(format: str) -> int:
        """A strip has as many weights as a group: custom_ops/cuda/strips.h."""
        layout = LAYOUTS[format]
        scales = PANEL * GROUP // min(layout.scale_run, 64) * layout.is_integer
        return PANEL * GROUP * layout.bits // 8 + 2 * scales * (1 + (layout.has_offsets or format == "Q5_0"))

    def matrix_bytes(self, shape: MatrixShape) -> int:
        return math.prod(self._tiling(shape)) * self._strip_bytes(shape.format)

    def new_matrices(self, shapes: Sequence[MatrixShape]) -> list[Matrix]:
        return [self._new_matrix(shape) for shape in shapes]

    def _new_matrix(self, shape: MatrixShape) -> Matrix:
        panels, groups = self._tiling(shape)
        if shape.format in FLOAT_STORAGE:
            matrix = Matrix(self._empty((panels, groups, PANEL * GROUP), shape.format), *shape)
        else:
            matrix = Matrix(self._empty((panels, groups, self._strip_bytes(shape.format)), "uint8"), *shape)
        if shape.outputs <= (last := (panels - 1) * PANEL):  # a panel that is all padding
            if shape.format in FROM_FLOATS:
                self.pack(matrix, np.zeros((1, shape.inputs), np.float32), last)
            else:
                layout = LAYOUTS[shape.format]
                self.pack_blocks(
                    matrix, np.zeros((1, shape.inputs // layout.block * layout.block_bytes), np.uint8), last
                )
        return matrix

    def new_cache(self, shape: CacheShape, blocks: int) -> Cache:
        return Cache(self._empty((blocks, *self._block_shape(shape)), self._element(shape)), shape)

    def new_states(self, count: int, size: int) -> Tensor:
        return self._empty((count, size), "float32")

    def read_memory(self, buffer: Tensor) -> int:
        if self._read_buffer[0] is not buffer:  # so that a repeated call measures the GPU's memory alone
            self._read_buffer = (buffer, self._upload(buffer.numpy()))
        return super().read_memory(self._read_buffer[1])
