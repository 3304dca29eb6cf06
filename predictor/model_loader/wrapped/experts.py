"""Mixtral's routing. PaddleNLP's own expects index shapes that Paddle 3.3 no longer gives, and fails."""

from functools import partial
from typing import Any

import numpy as np

from predictor.ops.framework import paddle, share
from predictor.ops.operands import Tensor


def mend_routing(network: Any) -> None:
    for layer in network.sublayers():
        if type(layer).__name__ == "MixtralSparseMoeBlock":
            layer.forward = partial(_mix_experts, layer.gate, layer.experts, layer.top_k)


def _mix_experts(gate: Any, experts: Any, top_k: int, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Each row goes to its `top_k` experts, weighted by a softmax over their scores alone."""
    rows = hidden.reshape([-1, hidden.shape[-1]])
    scores = gate(rows)
    best, chosen = paddle.topk(scores, top_k)
    weights, chosen = paddle.nn.functional.softmax(best).numpy(), chosen.numpy()
    inputs = rows.numpy()
    mixed = np.zeros_like(inputs)
    for expert in np.unique(chosen):
        own, rank = np.nonzero(chosen == expert)
        mixed[own] += weights[own, rank, None] * experts[int(expert)](share(inputs[own])).numpy()
    return share(mixed.reshape(list(hidden.shape))), scores
