"""A stored draft head on its two programs, in 8 bits."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from predictor.drafters.head.passes import TOP_COUNT
from predictor.graph.graph import Graph
from predictor.graph.weights import Weights
from predictor.model_loader.binding import bind
from predictor.models.draft_head import HeadSizes, build_guesses, build_trunk
from predictor.ops.interface import Ops
from predictor.ops.operands import Matrix, MatrixShape, Sampling, Tensor, blank_masks
from predictor.ops.program import Call, Program
from predictor.ops.row_settings import RowSettings
from predictor.runtime.hidden_states import HiddenStates, gathered
from predictor.runtime.row import TOKEN

Arrays = Mapping[str, NDArray[Any]]


def output_rows(vocabulary: NDArray[Any], vocab_size: int) -> NDArray[Any]:
    """Each token's row of the output layer. The last row stands for all tokens that were cut."""
    rows = np.full(vocab_size, len(vocabulary))
    rows[vocabulary] = np.arange(len(vocabulary))
    return rows


class HeadNetwork:
    def __init__(self, stored: Arrays, embedding: Matrix, ops: Ops) -> None:
        """`stored` is the head's file, and `embedding` the target's."""
        self.length, width = stored["slot_bias"].shape
        vocabulary, (_, vocab_size, hidden_size) = stored["vocabulary"], embedding.shape
        depths = len(stored["mean"]) // hidden_size - 1
        sizes = HeadSizes(
            vocab_size, hidden_size, depths, width, len(stored["down"]), self.length, len(vocabulary) + 1
        )
        self._ops, self._top_count = ops, min(TOP_COUNT, sizes.outputs)
        self._trunk, self._guesses = (
            _load(build, sizes, _by_module(stored), embedding, ops) for build in (build_trunk, build_guesses)
        )
        self._token_bias = ops.tensor(stored["bias_down"] @ stored["bias_up"].T)
        self._row_of = output_rows(vocabulary, vocab_size).tolist()
        self._token_of = np.append(vocabulary, -1).astype(np.float64)  # an unused entry's row is -1
        # The last output row takes its share of the probability, but is never listed.
        self._greedy = np.array([RowSettings(0, 0, 1, 0, 1, 0, 0, 0, 0, banned_count=1)], np.float64)
        self._no_masks = ops.tensor(blank_masks(len(vocabulary) + 1))
        self._banned, self._no_biases = (
            ops.tensor(np.array([len(vocabulary)], np.int32)),
            ops.tensor(np.zeros(1)),
        )

    def states(self, hidden: Sequence[HiddenStates], tokens: Sequence[int]) -> Tensor:
        """The one pass, from a row of hidden states for each request and its last token."""
        tapped = gathered(hidden, self._ops)
        return self._ops.run(self._trunk, Call((tapped.rows, tokens), [tapped.tensor]))[0]

    def guesses(self, states: Tensor, places: Iterable[tuple[int, int, int]]) -> NDArray[Any]:
        """A place is a request's row of `states`, a position in its draft, and the token drafted before.

        Returns [places, entries, 3]: the best token and then the top ones, as `Ops.sample` gives them.
        """
        pairs = [(row * self.length + position, self._row_of[token]) for row, position, token in places]
        logits = self._ops.run(self._guesses, Call([*zip(*pairs, strict=True)], (states, self._token_bias)))[
            0
        ]
        settings = self._ops.tensor(self._greedy.repeat(len(pairs), 0))
        summary = self._ops.sample(
            Sampling(logits, settings, self._banned, self._no_biases, self._no_masks, self._top_count, 0)
        )
        entries: NDArray[Any] = summary.numpy()[:, : 1 + self._top_count]
        entries[..., TOKEN] = self._token_of[entries[..., TOKEN].astype(np.intp)]
        return entries


def _by_module(stored: Arrays) -> Arrays:
    """The file's arrays, some of them stacked, under the names that the programs read."""
    arrays = {
        "negative_mean": -stored["mean"],
        "scale": stored["scale"],
        "input": stored["input"],
        "slots": stored["slots"].reshape(-1, stored["slots"].shape[-1]),
        "slots.bias": stored["slot_bias"].ravel(),
        "output": stored["output"],
    }
    for layer, ((gate, up), down) in enumerate(zip(stored["gate_up"], stored["down"], strict=True)):
        arrays |= {f"layers.{layer}.gate": gate, f"layers.{layer}.up": up, f"layers.{layer}.down": down}
    return arrays


def _load(
    build: Callable[[Graph, HeadSizes, Weights], None],
    sizes: HeadSizes,
    arrays: Arrays,
    embedding: Matrix,
    ops: Ops,
) -> Program:
    build(graph := Graph(), sizes, Weights())
    packed = ops.new_matrices([MatrixShape("int8", own.outputs, own.inputs) for own in graph.products])
    matrices = {table.name: embedding for table in graph.tables}
    for joined, matrix in zip(graph.products, packed, strict=True):
        ops.pack(
            matrix, joined.rows(lambda module, start, stop: arrays[module][start:stop], 0, joined.outputs)
        )
        matrices[joined.name] = matrix
    return bind(graph, ops, matrices, arrays.__getitem__, {})[0]
