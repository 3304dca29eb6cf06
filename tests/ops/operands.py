"""Operands for the ops, made from numpy arrays."""

import numpy as np

from predictor.ops.interface import FORMAT_BITS, MatrixShape
from predictor.ops.row_settings import RowSettings

FORMATS = list(FORMAT_BITS)
NEUTRAL = RowSettings(1, 0, 1, 0, 1, 0, 0, 0, 0)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def packed(ops, weights, format):
    (matrix,) = ops.new_matrices([MatrixShape(format, *weights.shape)])
    ops.pack(matrix, weights)
    return matrix


def unpacked(ops, matrix):
    return ops.embed(ops.tensor(np.arange(matrix.outputs, dtype=np.int32)), matrix).numpy()


def linear(ops, x, matrix, **options):
    tensors = {k: ops.tensor(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}
    return ops.linear(ops.tensor(x), matrix, **tensors).numpy()


def rounds_to_bfloat16(ops, format):
    """The CPU's bfloat16 dot product takes both operands in that type; the twin keeps x in float32."""
    return format == "bfloat16" and "bf16" in ops.name


def sample(ops, logits, settings, pool=(0,), top_count=1, biases=(2.5, -1, 7, 0.25)):
    operands = (
        np.asarray(logits, np.float32),
        np.array(settings, np.float64),
        np.array(pool, np.int32),
        np.array(biases, np.float32),
    )
    return ops.sample(*map(ops.tensor, operands), top_count, max(s.asked_count for s in settings)).numpy()


def assert_same_bits(actual, expected):
    assert not np.isnan(expected).any()
    np.testing.assert_array_equal(actual.view(f"u{actual.itemsize}"), expected.view(f"u{expected.itemsize}"))
