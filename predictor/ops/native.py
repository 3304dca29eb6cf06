"""The custom ops. Their layouts are described in custom_ops/common."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from predictor.errors import PredictorError
from predictor.ops.formats import LAYOUTS, NUMBERS
from predictor.ops.interface import Framework, Ops
from predictor.ops.machine import reserve_memory
from predictor.ops.operands import (
    GROUP,
    PANEL,
    Cache,
    CacheShape,
    Matrix,
    MatrixShape,
    Sampling,
    Tensor,
    round_up,
)
from predictor.ops.program import Call, Program

PAGE_TOKENS, CACHE_SCALE_BYTES = 16, 4
COMPACT_BYTES, SPILL_BYTES = 1552, 512  # for each group of a compact bfloat16 matrix
FLOAT_STORAGE = {"float32": np.float32, "bfloat16": np.uint16, "float16": np.float16}

HOST_IS_FULL = "the host is out of memory"  # as custom_ops/bindings/guard.h reports it
USE_LESS_MEMORY = (
    "lower kv_cache_memory, batch_size or prefill_chunk_size, or use a smaller model or a quant_type"
)


class NativeOps(Ops):
    is_batch_invariant = True

    def __init__(self, framework: Framework, instruction_set: str, index: int, threads: int) -> None:
        self._framework, self._share = framework, framework.share
        self.name = instruction_set
        self.threads = threads
        self._where = (index, threads)

    def call(self, op: str, *arguments: Any) -> Any:
        try:
            return self._framework.run_custom_op(f"predictor_{op}", *arguments, *self._where)
        except (MemoryError, OSError, RuntimeError) as error:
            if isinstance(error, MemoryError) or HOST_IS_FULL in str(error):
                raise PredictorError(f"{HOST_IS_FULL}; {USE_LESS_MEMORY}") from error
            raise

    @staticmethod
    def _tiling(shape: MatrixShape) -> tuple[int, int]:
        """Panels, and groups in each."""
        return math.ceil(shape.outputs / PANEL), math.ceil(shape.inputs / GROUP)

    def tensor(self, array: NDArray[Any]) -> Tensor:
        array = np.ascontiguousarray(array)
        return self._share(
            array if array.flags.aligned else array.copy()
        )  # a file's tensor may start at any byte

    def _is_compact(self, shape: MatrixShape) -> bool:
        # Without a byte shuffle, expanding the weights would cost more than reading fewer of them saves.
        return shape.format == "bfloat16" and self.name != "portable"

    def matrix_bytes(self, shape: MatrixShape) -> int:
        layout = LAYOUTS[shape.format]
        group = PANEL * GROUP * layout.bits // 8 + PANEL * GROUP * layout.field_bytes // layout.block
        return math.prod(self._tiling(shape)) * (COMPACT_BYTES if self._is_compact(shape) else group)

    def new_matrices(self, shapes: Sequence[MatrixShape]) -> list[Matrix]:
        # One region, in the order of use, so that reading ahead past the end of a matrix fetches the next.
        places, spills, end = [], [], 0
        for shape in shapes:
            start = round_up(end, 64)
            end = start + self.matrix_bytes(shape)
            if self._is_compact(shape):  # its spill area is hardly written, and takes memory only where it is
                spills.append(range(end, end + math.prod(self._tiling(shape)) * SPILL_BYTES))
                end = spills[-1].stop
            places.append(slice(start, end))
        memory, matrices = reserve_memory(end, sparse=spills), []
        for shape, place in zip(shapes, places, strict=True):
            storage = np.uint8 if self._is_compact(shape) else FLOAT_STORAGE.get(shape.format, np.uint8)
            matrices.append(
                Matrix(self._share(memory[place].view(storage).reshape(*self._tiling(shape), -1)), *shape)
            )
        return matrices

    def pack(self, matrix: Matrix, rows: NDArray[Any], first_row: int = 0) -> None:
        source = self._share(np.ascontiguousarray(rows.view(FLOAT_STORAGE[rows.dtype.name])))
        self.call("pack", matrix.data, source, NUMBERS[matrix.format], matrix.inputs, first_row)

    def pack_blocks(self, matrix: Matrix, blocks: NDArray[np.uint8], first_row: int = 0) -> None:
        source = self._share(np.ascontiguousarray(blocks).view(np.uint8))
        self.call("pack", matrix.data, source, NUMBERS[matrix.format], matrix.inputs, first_row)

    @staticmethod
    def _block_shape(shape: CacheShape) -> tuple[int, ...]:
        pages = shape.block_size // PAGE_TOKENS
        width = round_up(shape.head_dim, 16) + CACHE_SCALE_BYTES * (shape.dtype == "int8")
        return shape.layers, shape.kv_heads, pages, 2 * PAGE_TOKENS, width

    @staticmethod
    def _element(shape: CacheShape) -> str:
        return "uint8" if shape.dtype == "int8" else shape.dtype

    def block_bytes(self, shape: CacheShape) -> int:
        return math.prod(self._block_shape(shape)) * LAYOUTS[shape.dtype].bits // 8

    def new_cache(self, shape: CacheShape, blocks: int) -> Cache:
        memory = reserve_memory(blocks * self.block_bytes(shape))
        return Cache(
            self._share(memory.view(self._element(shape)).reshape(blocks, *self._block_shape(shape))), shape
        )

    def run(self, program: Program, call: Call) -> Sequence[Tensor]:
        words, weights = program.code
        operands = [self._share(words), *call.inputs, *(call.recurrence or ()), *weights]
        if plan := call.plan:
            operands += (plan.rows, plan.extras)
            for cache in call.caches:
                operands += (cache.data, plan.tables if cache.tables is None else cache.tables)
        indices: list[int] = []
        for own in call.indices:
            indices += (len(own), *own)
        outputs: Sequence[Tensor] = self.call("run", operands, indices)
        return outputs

    def move_slots(self, cache: Cache, moves: Sequence[tuple[int, int]]) -> None:
        self.call("move_slots", cache.data, self._share(np.array(moves, np.int32)))

    def sample(self, operands: Sampling) -> Tensor:
        return self.call("sample", *operands)[0]

    def read_memory(self, buffer: Tensor) -> int:
        return int(self.call("read_memory", buffer)[0].item())
