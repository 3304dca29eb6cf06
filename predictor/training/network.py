"""The head in Paddle, with its starting weights. predictor/models/draft_head.py runs the result."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from predictor.model_loader.decoder import Decoder
from predictor.models.draft_head import EPSILON
from predictor.ops.framework import copy_to, paddle
from predictor.ops.interface import Ops
from predictor.ops.operands import Tensor
from predictor.training.arguments import TrainingArgument
from predictor.training.features import features
from predictor.training.products import Products

Weights = dict[str, NDArray[Any]]
FROZEN = ("vocabulary", "mean", "scale", "output")
BIAS_RANK = 128
SAMPLED_ROWS = 4096  # for the inputs' mean and spread


def starting_weights(records: NDArray[Any], target: Decoder, sizes: TrainingArgument, seed: int) -> Weights:
    """A head that guesses each token by its frequency."""
    rng, width, layers = np.random.default_rng(seed), sizes.head_width, sizes.head_layers
    # Counting the runners-up too finds the frequent tokens from less text.
    counts = np.zeros(target.config.vocab_size)
    for start in range(0, len(records), SAMPLED_ROWS):
        some = records[start : start + SAMPLED_ROWS]
        np.add.at(counts, some["top_tokens"], np.exp(some["top_logprobs"]))
    vocabulary = np.argsort(-counts, kind="stable")[: sizes.head_vocabulary].astype(np.int32)
    log_counts = np.log1p(np.append(counts[vocabulary], counts.sum() - counts[vocabulary].sum()))
    sample = records[:: -(-len(records) // SAMPLED_ROWS)]
    joined = features(sample["hidden"].astype(np.float32), sample["token"], target)

    # The target's own output rows, along their main directions; the last column is the log frequency.
    last = target.products[-1]
    rows = target.ops.embed(vocabulary.tolist(), last.matrix).numpy() * (
        last.norm.weight.numpy() if last.norm else 1
    )
    rows -= rows.mean(0)
    variances, directions = np.linalg.eigh(rows.T @ rows)
    kept = min(width - 1, len(variances))
    rows = rows @ directions[:, -kept:] / (variances[-kept:] + 1e-3 * variances.mean()) ** 0.25
    output = np.zeros((len(vocabulary) + 1, width))
    output[:-1, :kept] = rows * 2 / np.sqrt((rows * rows).sum(1).mean())
    output[:, -1] = (log_counts - log_counts.mean()) / 8
    slot_bias = np.zeros((sizes.head_block, width))
    slot_bias[:, -1] = 8

    def normal(gain: float, *shape: int) -> NDArray[Any]:
        return rng.normal(0, gain / shape[-1] ** 0.5, shape)

    floats = {
        "mean": joined.mean(0),
        "scale": 1 / (joined.std(0) + 0.05),
        "input": normal(0.5, width, joined.shape[1]),
        "gate_up": normal(1, layers, 2, width, width),
        "down": normal(0.2, layers, width, width),
        "slots": normal(0.1, sizes.head_block, width, width),
        "slot_bias": slot_bias,
        "bias_down": normal(1, len(output), BIAS_RANK),
        "bias_up": normal(0.5, width, BIAS_RANK),
        "output": output,
    }
    return {"vocabulary": vocabulary} | {name: array.astype(np.float32) for name, array in floats.items()}


class Network:
    def __init__(self, weights: Weights, ops: Ops) -> None:
        self._place = paddle.CUDAPlace(0) if ops.device == "gpu" else paddle.CPUPlace()
        self._products = Products(ops)
        self._frozen = {name: weights[name] for name in FROZEN}
        self._output = self.tensor(weights["output"])
        self._shapes = {name: array.shape for name, array in sorted(weights.items()) if name not in FROZEN}
        # Stacked matrices are held apart, as slicing would cost a whole gradient for each.
        self._parts = {
            name: [self.tensor(part) for part in weights[name].reshape(-1, *shape[-2:])]
            for name, shape in self._shapes.items()
        }
        self.parameters = [(name, part) for name, parts in self._parts.items() for part in parts]
        for _, part in self.parameters:
            part.stop_gradient = False

    def tensor(self, array: NDArray[Any]) -> Tensor:
        return copy_to(array, self._place)

    def weights(self) -> Weights:
        return self._frozen | {
            name: np.stack([part.numpy() for part in self._parts[name]]).reshape(shape)
            for name, shape in self._shapes.items()
        }

    def logits(self, joined: NDArray[Any], previous: Sequence[NDArray[Any]]) -> Tensor:
        """Position k is computed for the first `len(previous[k])` inputs, after those output rows.

        Returns [the rows of position 0, then of 1 and so on, output rows].
        """
        parts, linear = self._parts, self._products.linear
        x = linear(self.tensor((joined - self._frozen["mean"]) * self._frozen["scale"]), parts["input"][0])
        for gate, up, down in zip(parts["gate_up"][::2], parts["gate_up"][1::2], parts["down"], strict=True):
            normed = _unit_rms(x)
            x = x + linear(paddle.nn.functional.silu(linear(normed, gate)) * linear(normed, up), down)
        x = _unit_rms(x)
        slots = [
            linear(x[: len(rows)], matrix) + parts["slot_bias"][0][slot]
            for slot, (matrix, rows) in enumerate(zip(parts["slots"], previous, strict=True))
        ]
        low_rank = paddle.nn.functional.embedding(
            self.tensor(np.concatenate(previous)), parts["bias_down"][0]
        )
        return linear(paddle.concat(slots) + linear(low_rank, parts["bias_up"][0]), self._output)


def _unit_rms(x: Tensor) -> Tensor:
    return x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + EPSILON)
