"""How each format rounds, in plain Paddle. The results are float32."""

import numpy as np

from predictor.ops.formats import LAYOUTS
from predictor.ops.framework import paddle, share
from predictor.ops.operands import GROUP, Tensor, round_up

LARGEST_HALF = 65504.0
SCALE_OFFSETS = (0.0, -0.25, 0.25, -0.5, 0.5, -0.75, 0.75, -1.0)


def round_to_half(x: Tensor) -> Tensor:
    # Through numpy: Paddle's CPU cast truncates where it should round.
    return share(x.clip(-LARGEST_HALF, LARGEST_HALF).numpy().astype(np.float16).astype(np.float32))


def _reciprocal(x: Tensor) -> Tensor:
    return paddle.where(x.abs() > 1e-30, 1 / x, paddle.zeros_like(x))


def _groups(x: Tensor) -> Tensor:
    """[rows, inputs] -> [rows, groups, GROUP], padded with zeros."""
    rows, inputs = x.shape
    if inputs % GROUP:
        x = paddle.concat([x, x.new_zeros([rows, round_up(inputs, GROUP) - inputs])], axis=1)
    return x.reshape([rows, -1, GROUP])


def round_weights(weights: Tensor, bits: int) -> Tensor:
    """Each group's nearest levels, on the best of a few scales. At 4 bits its largest weight stays exact."""
    groups, half = _groups(weights), 2 ** (bits - 1)
    largest = groups.take_along_axis(groups.abs().argmax(-1, keepdim=True), -1)
    scales, errors = [], []
    for offset in SCALE_OFFSETS:
        levels = (groups * (-(half + offset) * _reciprocal(largest))).clip(-half, half - 1).round()
        scale = (groups * levels).sum(-1, keepdim=True) * _reciprocal(levels.square().sum(-1, keepdim=True))
        scales.append(scale)
        errors.append((groups - scale * levels).square().sum(-1, keepdim=True))
    best = paddle.concat(errors, -1).argmin(-1, keepdim=True)
    searched = paddle.concat(scales, -1).take_along_axis(best, -1)
    scale = round_to_half(largest / -half if bits == 4 else searched)
    rounded = (groups * _reciprocal(scale)).clip(-half, half - 1).round() * scale
    return rounded.flatten(1)[:, : weights.shape[1]]


def round_to_signs(weights: Tensor) -> Tensor:
    groups = weights.reshape([weights.shape[0], -1, LAYOUTS["int1"].block])
    scale = round_to_half(groups.abs().mean(-1, keepdim=True))
    return paddle.where(groups >= 0, scale, -scale).flatten(1)


def round_activations(x: Tensor) -> Tensor:
    groups = _groups(x)
    scale = groups.abs().max(-1, keepdim=True) / 127
    return ((groups * _reciprocal(scale)).round() * scale).flatten(1)[:, : x.shape[1]]


def round_activations_for_signs(x: Tensor) -> Tensor:
    """So that no quad's magnitudes pass a byte: custom_ops/cpu/kernels/sign_product.h."""
    quads = x.reshape([x.shape[0], -1, LAYOUTS["int1"].block // 4, 4])
    scale = quads.abs().sum(-1, keepdim=True).max(2, keepdim=True) / 253
    return ((quads * _reciprocal(scale)).round() * scale).flatten(1)


def round_for_cache(heads: Tensor, dtype: str) -> Tensor:
    """[..., head_dim]"""
    if dtype != "int8":
        return round_to_half(heads) if dtype == "float16" else heads
    scale = round_to_half(heads.abs().max(-1, keepdim=True) / 127)
    return (heads * _reciprocal(scale)).clip(-127, 127).round() * scale
