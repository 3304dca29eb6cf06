"""A draft head's maths, on the engine's ops. predictor/training/network.py is its trainable twin."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from predictor.drafters.head.file import HeadFile
from predictor.models.decoder import Decoder
from predictor.ops.interface import GATE_RUN, MatrixShape, Tensor
from predictor.ops.row_settings import RowSettings
from predictor.runtime.row import TOKEN

EPSILON = 1e-6
TOP_COUNT = 8


def unit_rms(rows: NDArray[Any]) -> NDArray[Any]:
    scaled: NDArray[Any] = rows / np.sqrt((rows * rows).sum(-1, keepdims=True) / rows.shape[-1] + EPSILON)
    return scaled


def features(hidden: NDArray[Any], tokens: Any, target: Decoder) -> NDArray[Any]:
    """A head's input: [rows, depths, hidden_size] of unit RMS, joined with the next token's embedding."""
    ops = target.ops
    embedded = ops.embed(ops.tensor(np.array(tokens, np.int32)), target.weights.embedding).numpy()
    return np.concatenate([hidden.reshape(len(hidden), -1), unit_rms(embedded)], axis=1)


def output_rows(vocabulary: NDArray[Any], vocab_size: int) -> NDArray[Any]:
    """Each token's row of the output layer. The last row stands for all tokens that were cut."""
    rows = np.full(vocab_size, len(vocabulary))
    rows[vocabulary] = np.arange(len(vocabulary))
    return rows


class HeadNetwork:
    def __init__(self, file: HeadFile, target: Decoder) -> None:
        self._target, self._ops = target, target.ops
        weights = file.weights
        self.block, width = weights["slot_bias"].shape
        # [layers, gate and up, width, width] becomes runs of gate rows between runs of up rows.
        gate_up = weights["gate_up"].reshape(-1, 2, width // GATE_RUN, GATE_RUN, width).swapaxes(1, 2)
        layers = zip(gate_up.reshape(-1, 2 * width, width), weights["down"], strict=True)
        arrays = [weights["input"], *(array for layer in layers for array in layer)]
        arrays += [weights["slots"].reshape(-1, width), weights["output"]]
        matrices = self._ops.new_matrices([MatrixShape("int8", *array.shape) for array in arrays])
        for matrix, array in zip(matrices, arrays, strict=True):
            self._ops.pack(matrix, np.ascontiguousarray(array))
        self._input, *between, self._slots, self._output = matrices
        self._layers = list(zip(between[::2], between[1::2], strict=True))
        self._ones = self._ops.tensor(np.ones(width, np.float32))
        self._mean, self._scale = weights["mean"], weights["scale"]
        self._slot_bias = weights["slot_bias"]
        self._token_bias = weights["bias_down"] @ weights["bias_up"].T  # [output rows, width]
        vocabulary = weights["vocabulary"]
        self._row_of = output_rows(vocabulary, target.config.vocab_size)
        self._token_of = np.append(vocabulary, -1)  # so that -1, an unused entry, stays -1
        # The row for cut tokens takes its share of the probability, but is never listed.
        self._banned = self._ops.tensor(np.array([len(vocabulary)], np.int32))
        self._line = np.array(RowSettings(0, 0, 1, 0, 1, 0, 0, 0, 0, banned_count=1), np.float64)
        self._no_biases = self._ops.tensor(np.zeros(1, np.float64))

    def blocks(self, hidden: Sequence[NDArray[Any]], tokens: Sequence[int]) -> NDArray[Any]:
        """The one pass: [requests, block, width], from each one's hidden states and its last token."""
        linear = self._ops.linear
        joined = features(unit_rms(np.array(hidden)), tokens, self._target)
        x = linear(self._ops.tensor((joined - self._mean) * self._scale), self._input)
        for gate_up, down in self._layers:
            x = linear(linear(x, gate_up, norm=self._ones, epsilon=EPSILON, gated=True), down, residual=x)
        slots = linear(x, self._slots, norm=self._ones, epsilon=EPSILON).numpy()
        blocks: NDArray[Any] = slots.reshape(len(tokens), self.block, -1) + self._slot_bias
        return blocks

    def logits(self, slots: Sequence[NDArray[Any]], previous: Sequence[int]) -> Tensor:
        """[rows, output rows], for positions of blocks, each after the token that is drafted before it."""
        biased = np.array(slots) + self._token_bias[self._row_of[previous]]
        return self._ops.linear(self._ops.tensor(biased), self._output)

    def guesses(self, slots: Sequence[NDArray[Any]], previous: Sequence[int]) -> NDArray[Any]:
        """[rows, 1 + TOP_COUNT, 3]: the best token and then the top ones, as `Ops.sample` gives them."""
        settings = self._ops.tensor(self._line[None].repeat(len(slots), 0))
        logits = self.logits(slots, previous)
        summary = self._ops.sample(logits, settings, self._banned, self._no_biases, TOP_COUNT, 0)
        entries: NDArray[Any] = summary.numpy()[:, : 1 + TOP_COUNT]
        entries[..., TOKEN] = self._token_of[entries[..., TOKEN].astype(np.intp)]
        return entries
