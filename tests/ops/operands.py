"""Operands for the ops, made from numpy arrays."""

import numpy as np

from benchmarks.programs import LayerWeights, run_linear
from predictor.ops.formats import FROM_FLOATS
from predictor.ops.operands import LowRank, MatrixShape, Sampling, blank_masks
from predictor.ops.row_settings import RowSettings

FORMATS = list(FROM_FLOATS)
NEUTRAL = RowSettings(1, 0, 1, 0, 1, 0, 0, 0, 0)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def packed(ops, weights, format):
    (matrix,) = ops.new_matrices([MatrixShape(format, *weights.shape)])
    ops.pack(matrix, weights)
    return matrix


def low_rank(ops, base, rank, format="float32"):
    down, up = normal(rank, rank, base.inputs) / base.inputs**0.5, normal(rank + 1, base.outputs, rank)
    return LowRank(packed(ops, down, format), packed(ops, up / (4 * rank) ** 0.5, format))


def varied_layers(ops, formats, hidden, inner, heads, kv_heads, head_dim):
    """Two layers that have every optional part between them, and differ in each."""
    qkv_size = (heads + 2 * kv_heads) * head_dim
    shapes = [(qkv_size, hidden), (hidden, heads * head_dim), (2 * inner, hidden), (hidden, inner)]
    qkv, out, gate_up, down = (
        packed(ops, normal(seed, *shape) / shape[1] ** 0.5, format)
        for seed, (shape, format) in enumerate(zip(shapes, formats, strict=True))
    )
    norm, query_norm, key_norm, bias = (
        ops.tensor(1 + normal(seed, size) / 4)
        for seed, size in enumerate((hidden, head_dim, head_dim, qkv_size))
    )
    layer = LayerWeights(norm, qkv, out, norm, gate_up, down)
    first = low_rank(ops, qkv, 1), None, low_rank(ops, gate_up, 40), None
    second = None, low_rank(ops, out, 8), None, low_rank(ops, down, 33)
    return [
        layer._replace(qkv_bias=bias, key_norm=key_norm, adapters=first),
        layer._replace(query_norm=query_norm, window=9, adapters=second),
    ]


def unpacked(ops, matrix):
    return ops.embed(range(matrix.outputs), matrix).numpy()


def linear(ops, x, matrix, **options):
    tensors = {k: ops.tensor(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}
    return run_linear(ops, ops.tensor(x), matrix, **tensors).numpy()


def rounds_to_bfloat16(ops, format):
    """The CPU's bfloat16 dot product takes both operands in that type; the twin keeps x in float32."""
    return format == "bfloat16" and "bf16" in ops.name


def sample(ops, logits, settings, pool=(0,), top_count=1, biases=(2.5, -1, 7, 0.25), masks=None):
    operands = (
        np.asarray(logits, np.float32),
        np.array(settings, np.float64),
        np.array(pool, np.int32),
        np.array(biases, np.float64),
        blank_masks(np.shape(logits)[1]) if masks is None else masks,
    )
    return ops.sample(
        Sampling(*map(ops.tensor, operands), top_count, max(s.asked_count for s in settings))
    ).numpy()


def assert_same_bits(actual, expected):
    assert not np.isnan(expected).any()
    np.testing.assert_array_equal(actual.view(f"u{actual.itemsize}"), expected.view(f"u{expected.itemsize}"))
