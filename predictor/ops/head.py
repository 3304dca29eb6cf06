"""A draft head's two ops. `Head` builds them from the general ones, and is the twin of the CPU's own."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from predictor.ops.interface import Matrix, Ops, Tensor
from predictor.ops.native import NativeOps
from predictor.ops.row_settings import RowSettings

EPSILON = 1e-6


class HeadWeights(NamedTuple):
    embedding: Matrix  # the target's
    mean: NDArray[np.float32]  # [(depths + 1) * hidden_size]
    scale: NDArray[np.float32]
    input: Matrix
    layers: Sequence[tuple[Matrix, Matrix]]  # gate_up and down
    slots: Matrix  # [block * width, width]
    slot_bias: NDArray[np.float32]  # [block, width]
    token_bias: NDArray[np.float32]  # [output rows, width]
    output: Matrix  # its last row stands for all tokens that are not in `vocabulary`
    vocabulary: NDArray[np.int32]


def unit_rms(rows: NDArray[Any]) -> NDArray[Any]:
    scaled: NDArray[Any] = rows / np.sqrt((rows * rows).sum(-1, keepdims=True) / rows.shape[-1] + EPSILON)
    return scaled


def features(hidden: NDArray[Any], tokens: Any, embedding: Matrix, ops: Ops) -> NDArray[Any]:
    """A head's input: [rows, depths, hidden_size] of unit RMS, joined with the next token's embedding."""
    embedded = ops.embed(ops.tensor(np.array(tokens, np.int32)), embedding).numpy()
    return np.concatenate([hidden.reshape(len(hidden), -1), unit_rms(embedded)], axis=1)


class Head:
    def __init__(self, ops: Ops, weights: HeadWeights) -> None:
        self._ops, self._weights = ops, weights

    def blocks(self, hidden: NDArray[np.float32], tokens: list[int]) -> Any:
        """From [requests, depths, hidden_size] and each one's last token: [requests * block, width]."""
        ops, weights = self._ops, self._weights
        ones = ops.tensor(np.ones(weights.input.outputs, np.float32))
        joined = features(unit_rms(hidden), tokens, weights.embedding, ops)
        x = ops.linear(ops.tensor((joined - weights.mean) * weights.scale), weights.input)
        for gate_up, down in weights.layers:
            x = ops.linear(ops.linear(x, gate_up, norm=ones, epsilon=EPSILON, gated=True), down, residual=x)
        slots = ops.linear(x, weights.slots, norm=ones, epsilon=EPSILON).numpy()
        return (slots + weights.slot_bias.ravel()).reshape(-1, weights.input.outputs)

    def guesses(self, blocks: Any, places: list[int], top_count: int) -> NDArray[Any]:
        """`places` alternates a row of `blocks` with the output row of the token drafted before it.

        Returns [places, 1 + top_count, 3]: the best token and then the top ones, as `Ops.sample` gives them.
        The last output row takes its share of the probability, but is never listed.
        """
        ops, weights = self._ops, self._weights
        logits = ops.linear(
            ops.tensor(blocks[places[::2]] + weights.token_bias[places[1::2]]), weights.output
        )
        greedy = RowSettings(0, 0, 1, 0, 1, 0, 0, 0, 0, banned_count=1)
        settings = ops.tensor(np.array([greedy] * (len(places) // 2), np.float64))
        banned, no_biases = ops.tensor(np.array([len(weights.vocabulary)], np.int32)), ops.tensor(np.zeros(1))
        entries: NDArray[Any] = ops.sample(logits, settings, banned, no_biases, top_count, 0).numpy()
        entries = entries[:, : 1 + top_count]
        rows = entries[..., 0].astype(np.intp)
        entries[..., 0] = np.where(rows < 0, -1, weights.vocabulary[rows])
        return entries


class FusedHead(Head):
    """A head's products are so small that on a CPU the calls between them would take most of its time."""

    def __init__(self, ops: NativeOps, weights: HeadWeights) -> None:
        super().__init__(ops, weights)
        self._call = ops.call
        self._for_blocks: list[Tensor] = [
            weights.embedding.data,
            ops.tensor(weights.mean),
            ops.tensor(weights.scale),
            weights.input.data,
            weights.slots.data,
            ops.tensor(weights.slot_bias),
            *(matrix.data for layer in weights.layers for matrix in layer),
        ]
        self._for_guesses = (
            ops.tensor(weights.token_bias),
            weights.output.data,
            ops.tensor(weights.vocabulary),
        )

    def blocks(self, hidden: NDArray[np.float32], tokens: list[int]) -> Any:
        states, vocab_size = self._ops.tensor(hidden), self._weights.embedding.outputs
        return self._call("head_blocks", states, self._for_blocks, tokens, vocab_size, EPSILON)[0]

    def guesses(self, blocks: Any, places: list[int], top_count: int) -> NDArray[Any]:
        entries: NDArray[Any] = self._call("head_guesses", blocks, *self._for_guesses, places, top_count)[
            0
        ].numpy()
        return entries


def head_on(ops: Ops, weights: HeadWeights) -> Head:
    return (
        FusedHead(ops, weights) if ops.device == "cpu" and isinstance(ops, NativeOps) else Head(ops, weights)
    )
