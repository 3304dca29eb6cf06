"""The plain Paddle twin of each op: what the custom ops are tested against, and what runs without them.

Weights and the cache are held in float32, rounded as their format would round them.
"""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from predictor.ops.blocks import decode
from predictor.ops.formats import BLOCK_FORMATS, LAYOUTS
from predictor.ops.framework import paddle, share
from predictor.ops.interface import Ops
from predictor.ops.machine import reserve_memory
from predictor.ops.operands import (
    Cache,
    CacheShape,
    Matrix,
    MatrixShape,
    Sampling,
    Tensor,
)
from predictor.ops.plain_program import Interpreter
from predictor.ops.plain_rounding import round_to_half, round_to_signs, round_weights
from predictor.ops.plain_sampling import summarise_row
from predictor.ops.program import Call, Program
from predictor.ops.row_settings import RowSettings


class PlainOps(Ops):
    name = "plain Paddle"
    is_batch_invariant = False
    interpreter = Interpreter

    def __init__(self, threads: int) -> None:
        self.threads = threads
        paddle.base.core.set_num_threads(threads)

    def tensor(self, array: NDArray[Any]) -> Tensor:
        return share(np.ascontiguousarray(array))

    def matrix_bytes(self, shape: MatrixShape) -> int:
        return shape.outputs * shape.inputs * 4

    def new_matrices(self, shapes: Sequence[MatrixShape]) -> list[Matrix]:
        return [Matrix(share(np.zeros(shape[1:], np.float32)), *shape) for shape in shapes]

    def pack(self, matrix: Matrix, rows: NDArray[Any], first_row: int = 0) -> None:
        if matrix.format == "bfloat16":
            rows = rows.astype(ml_dtypes.bfloat16)
        values = self.tensor(rows.astype(np.float32))
        if matrix.format == "float16":
            values = round_to_half(values)
        elif matrix.format == "int1":
            values = round_to_signs(values)
        elif matrix.format.startswith("int"):
            values = round_weights(values, LAYOUTS[matrix.format].bits)
        matrix.data[first_row : first_row + len(rows)] = values

    def pack_blocks(self, matrix: Matrix, blocks: NDArray[np.uint8], first_row: int = 0) -> None:
        kind = next(kind for kind, format in BLOCK_FORMATS.items() if format == matrix.format)
        matrix.data[first_row : first_row + len(blocks)] = self.tensor(decode(blocks, kind))

    def block_bytes(self, shape: CacheShape) -> int:
        return shape.layers * shape.block_size * 2 * shape.kv_heads * shape.head_dim * 4

    def new_cache(self, shape: CacheShape, blocks: int) -> Cache:
        """For each layer, [slots, key heads then value heads, head_dim]."""
        memory = reserve_memory(blocks * self.block_bytes(shape)).view(np.float32)
        layers = memory.reshape(shape.layers, -1, 2 * shape.kv_heads, shape.head_dim)
        return Cache([share(layer) for layer in layers], shape)

    def run(self, program: Program, call: Call) -> Sequence[Tensor]:
        return self.interpreter(call).run(program)

    def move_slots(self, cache: Cache, moves: Sequence[tuple[int, int]]) -> None:
        for layer in cache.data:
            for source, target in moves:
                layer.scatter_(
                    self.tensor(np.array([target])), layer.index_select(self.tensor(np.array([source])))
                )

    def sample(self, operands: Sampling) -> Tensor:
        logits, settings, *pools, top_count, asked_width = operands
        tokens, biases, masks = (pool.numpy() for pool in pools)
        summaries = [
            summarise_row(logits[index], RowSettings(*row), tokens, biases, masks, top_count, asked_width)
            for index, row in enumerate(settings.tolist())
        ]
        return self.tensor(np.stack(summaries))

    def read_memory(self, buffer: Tensor) -> int:
        words = buffer.flatten()
        while (count := words.shape[0]) > 1:
            folded = words[: count // 2] ^ words[count - count // 2 :]
            words = paddle.concat([folded, words[count // 2 : count // 2 + 1]]) if count % 2 else folded
        return int(words.item())
