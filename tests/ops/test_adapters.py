import numpy as np
import pytest
from numpy.testing import assert_allclose

from benchmarks.cuda.check_products import fitted
from predictor.ops.loading import load_ops
from predictor.ops.operands import LowRank
from tests.ops.operands import FORMATS, assert_same_bits, linear, low_rank, normal, packed, unpacked


@pytest.mark.parametrize("format", FORMATS)
def test_an_adapter_adds_its_product_before_the_residual_or_the_gate(ops, twin, format):
    inputs = fitted(70, format)
    x, norm, residual = normal(0, 7, inputs), 1 + normal(1, inputs) / 4, normal(2, 7, 96)
    normed = x / np.sqrt((x * x).mean(-1, keepdims=True)) * norm
    for each, rank in ((ops, 1), (ops, 45), (twin, 3)):
        matrix = packed(each, normal(3, 96, inputs) / 8, format)
        adapter = low_rank(each, matrix, rank)
        down, up = (unpacked(each, part) for part in adapter)
        expected = linear(each, x, matrix, norm=norm) + normed @ down.T @ up.T
        added = linear(each, x, matrix, norm=norm, residual=residual, adapter=adapter)
        assert_allclose(added, expected + residual, atol=1e-5)
        gate, lifted = (part.reshape(7, -1) for part in np.split(expected.reshape(7, 3, 32), 2, -1))
        gated = linear(each, x, matrix, norm=norm, swiglu=True, adapter=adapter)
        assert_allclose(gated, gate / (1 + np.exp(-gate)) * lifted, atol=5e-5)


@pytest.mark.parametrize("format", ["float32", "bfloat16", "float16"])
def test_an_adapted_row_is_the_same_bits_in_any_pass(ops, kernels, format):
    matrix, x = packed(ops, normal(0, 75, 70), "int4"), normal(1, 40, 70)
    adapter = low_rank(ops, matrix, 5, format)
    whole = linear(ops, x, matrix, adapter=adapter)
    down, up = (unpacked(ops, part) for part in adapter)
    assert_allclose(whole - linear(ops, x, matrix), x @ down.T @ up.T, atol=0.02)
    for threads, rows in [(1, slice(3, 4)), (1, slice(5, 18)), (3, slice(0, 40))]:
        assert_same_bits(linear(load_ops(threads, kernels), x[rows], matrix, adapter=adapter), whole[rows])


BAD_ADAPTERS = {
    "adapter's up has": lambda ops, down, up: (down, packed(ops, normal(0, 70, 4), "float32")),
    "float formats": lambda ops, down, up: (packed(ops, normal(0, 4, 64), "int8"), up),
    "down has the wrong shape": lambda ops, down, up: (down._replace(data=up.data), up),
    "up has the wrong shape": lambda ops, down, up: (down, up._replace(data=down.data)),
}


@pytest.mark.parametrize("message", BAD_ADAPTERS)
def test_a_bad_adapter_raises(message):
    ops = load_ops(1)
    matrix = packed(ops, normal(0, 40, 64), "int8")
    adapter = LowRank(*BAD_ADAPTERS[message](ops, *low_rank(ops, matrix, 4)))
    with pytest.raises((ValueError, OSError), match=message):
        linear(ops, normal(0, 2, 64), matrix, adapter=adapter)
