"""A draft head's weights, packed for the ops. predictor/training/network.py is its trainable twin."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from predictor.drafters.head.file import HeadFile
from predictor.models.decoder import Decoder
from predictor.ops.head import HeadWeights, head_on
from predictor.ops.interface import GATE_RUN, Matrix, MatrixShape, Ops

TOP_COUNT = 8


def output_rows(vocabulary: NDArray[Any], vocab_size: int) -> NDArray[Any]:
    """Each token's row of the output layer. The last row stands for all tokens that were cut."""
    rows = np.full(vocab_size, len(vocabulary))
    rows[vocabulary] = np.arange(len(vocabulary))
    return rows


def pack_head(weights: dict[str, NDArray[Any]], embedding: Matrix, ops: Ops) -> HeadWeights:
    width = weights["slot_bias"].shape[1]
    # [layers, gate and up, width, width] becomes runs of gate rows between runs of up rows.
    gate_up = weights["gate_up"].reshape(-1, 2, width // GATE_RUN, GATE_RUN, width).swapaxes(1, 2)
    layers = zip(gate_up.reshape(-1, 2 * width, width), weights["down"], strict=True)
    arrays = [weights["input"], *(array for layer in layers for array in layer)]
    arrays += [weights["slots"].reshape(-1, width), weights["output"]]
    matrices = ops.new_matrices([MatrixShape("int8", *array.shape) for array in arrays])
    for matrix, array in zip(matrices, arrays, strict=True):
        ops.pack(matrix, np.ascontiguousarray(array))
    first, *between, slots, output = matrices
    return HeadWeights(
        embedding=embedding,
        input=first,
        layers=list(zip(between[::2], between[1::2], strict=True)),
        slots=slots,
        token_bias=weights["bias_down"] @ weights["bias_up"].T,
        output=output,
        **{name: weights[name] for name in ("mean", "scale", "slot_bias", "vocabulary")},
    )


class HeadNetwork:
    def __init__(self, file: HeadFile, target: Decoder) -> None:
        self.block = len(file.weights["slot_bias"])
        self._head = head_on(target.ops, pack_head(file.weights, target.weights.embedding, target.ops))
        self._row_of = output_rows(file.weights["vocabulary"], target.config.vocab_size).tolist()

    def blocks(self, hidden: Sequence[NDArray[Any]], tokens: list[int]) -> Any:
        """The one pass, from each request's hidden states and its last token."""
        return self._head.blocks(np.array(hidden), tokens)

    def guesses(self, blocks: Any, places: Iterable[tuple[int, int, int]]) -> NDArray[Any]:
        """[places, 1 + TOP_COUNT, 3]. A place is a block, a position in it, and the token drafted before."""
        rows: list[int] = []
        for index, position, token in places:
            rows += (index * self.block + position, self._row_of[token])
        return self._head.guesses(blocks, rows, TOP_COUNT)
