"""The instruction for a mixture of experts, against numpy."""

import numpy as np

from benchmarks.cuda.check_products import (
    as_multiplied,
    assert_close,
    assert_same,
    fitted,
    normal,
    random_matrix,
    rounded,
    stored,
    swiglu,
)
from predictor.ops import program as code
from predictor.ops.operands import EXPERT_RUN, LowRank, round_up


class Mixture:
    """The seed also decides whether it has a bias, and renormalises."""

    def __init__(self, ops, seed, format, count, chosen, width, inner, has_adapters=False):
        self._ops, self.count, self._chosen, self.width, self._inner = ops, count, chosen, width, inner
        self._renormalises, self._bias = seed % 2 == 0, normal(seed, count) / 16 if seed % 4 < 2 else None
        shapes = [(round_up(2 * inner, EXPERT_RUN), width), (round_up(width, EXPERT_RUN), inner)]

        def stack(format, outputs, inputs):
            return random_matrix(ops, seed + inputs, format, count * outputs, inputs)

        self._matrices = [stack(format, *shape) for shape in shapes]
        self._adapters = [
            LowRank(stack("float32", EXPERT_RUN, inputs), stack("float32", outputs, EXPERT_RUN))
            if has_adapters
            else None
            for outputs, inputs in shapes
        ]

    def instruction(self, x, logits, add=None):
        bias = None if self._bias is None else self._ops.tensor(self._bias)
        routing = (self._chosen, self._renormalises, bias)
        return code.Experts(
            self.width, x, logits, *routing, self._inner, *self._matrices, *self._adapters, add=add
        )

    def run(self, x, logits):
        inputs = code.Input(self.width, 0), code.Input(self.count, 1)
        program = code.Program.of(
            *inputs, self.instruction(code.Value(0, self.width), code.Value(1, self.count))
        )
        return self._ops.run(program, code.Call(inputs=[*map(self._ops.tensor, (x, logits))]))[0].numpy()

    def reference(self, x, logits):
        """Every expert meets every row, and most get a weight of 0."""
        chances = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
        scores = chances if self._bias is None else chances + self._bias
        weights = chances * (scores >= np.sort(scores)[:, [-self._chosen]])
        weights /= weights.sum(1, keepdims=True) if self._renormalises else 1
        gated = self._project(x[None], 0).astype(np.float32)
        inner = swiglu(gated.reshape(-1, gated.shape[-1])).reshape(self.count, len(x), -1)
        return np.einsum(
            "erw,re->rw", self._project(inner[..., : self._inner], 1)[..., : self.width], weights
        )

    def _project(self, x, which):
        def product(x, matrix):
            weights = as_multiplied(stored(self._ops, matrix), matrix.format).reshape(
                self.count, -1, matrix.inputs
            )
            return x.astype(np.float64) @ weights.swapaxes(1, 2)

        matrix, adapter = self._matrices[which], self._adapters[which]
        x = rounded(x, matrix.format)
        return product(x, matrix) + (product(product(x, adapter.down), adapter.up) if adapter else 0)


def check_experts(ops):
    """More experts than a warp has lanes, and rows that fill tiles of several sizes."""
    for seed, (format, count, chosen, rows) in enumerate(
        [("float32", 3, 2, 40), ("float16", 37, 5, 9), ("Q4_K", 2, 1, 70), ("int8", 2, 2, 130)]
    ):
        mixture = Mixture(ops, seed, format, count, chosen, fitted(70, format), fitted(40, format), seed < 2)
        x, logits = normal(1, rows, mixture.width), normal(2, rows, count)
        whole = mixture.run(x, logits)
        assert_close(whole, mixture.reference(x, logits), 1e-4 if format == "float32" else 2e-2, format)
        logits[2] = np.nan
        some = mixture.run(x[:4], logits[:4])
        assert np.isnan(some[2]).all(), format
        assert_same(some[[0, 1, 3]], whole[[0, 1, 3]], format)
