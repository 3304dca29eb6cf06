import ml_dtypes
import numpy as np
import pytest

from benchmarks.cuda.check_products import KERNELS, fitted, random_matrix
from predictor.ops.formats import LAYOUTS
from predictor.ops.loading import load_ops
from predictor.ops.operands import MatrixShape
from tests.ops.operands import (
    FORMATS,
    assert_same_bits,
    linear,
    normal,
    packed,
    rounds_to_bfloat16,
    unpacked,
)

SHAPES = [(1, 1), (31, 33), (64, 64), (97, 250), (160, 1100)]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("source", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_packing_rounds_like_the_twin(ops, twin, format, source):
    for outputs, inputs in SHAPES[:4]:
        weights = normal(0, outputs, fitted(inputs, format)).astype(source)
        weights[1:2] = 0
        ours, theirs = (unpacked(each, packed(each, weights, format)) for each in (ops, twin))
        if format.startswith("int"):  # two scales may be almost equally good, so compare how good
            errors = [np.linalg.norm(w - weights.astype(np.float32)) for w in (ours, theirs)]
            assert errors[0] == pytest.approx(errors[1], rel=0.01, abs=1e-3)
            assert errors[0] < np.linalg.norm(theirs) * 1.6 / 2 ** LAYOUTS[format].bits
        else:
            assert_same_bits(ours, theirs)


@pytest.mark.parametrize("format", FORMATS)
def test_packing_in_slabs_equals_packing_at_once(ops, format):
    weights = normal(1, 101, fitted(70, format))
    (matrix,) = ops.new_matrices([MatrixShape(format, *weights.shape)])
    for start in (64, 0):
        ops.pack(matrix, weights[start : start + 64], start)
    assert_same_bits(unpacked(ops, matrix), unpacked(ops, packed(ops, weights, format)))


@pytest.mark.parametrize(("format", "low", "high"), [("int8", -127, 127), ("int4", -8, 7)])
def test_gguf_groups_fit_unchanged(ops, format, low, high):
    """Q8_0 puts a group's largest weight at 127 or -127, and Q4_0 puts it at -8."""
    rng = np.random.default_rng(2)
    levels = rng.integers(low, high + 1, (40, 3, 32))
    levels[:, :, 5] = low
    scales = (rng.uniform(0.001, 0.1, (40, 3, 1)) * rng.choice([-1, 1], (40, 3, 1))).astype(np.float16)
    weights = (levels * scales.astype(np.float64)).astype(np.float32).reshape(40, 96)
    np.testing.assert_array_equal(unpacked(ops, packed(ops, weights, format)), weights)


@pytest.mark.parametrize("high_bytes", [1, 16, 17, 100])
def test_bfloat16_is_kept_exactly_however_varied_a_block_is(ops, high_bytes):
    """Up to 16 different high bytes fit a compact block's table, and more go to its spill area."""
    rng = np.random.default_rng(high_bytes)
    highs = rng.choice([*range(0x10, 0x44), *range(0x90, 0xC4)], high_bytes, replace=False)
    bits = rng.choice(highs, (64, 96)) << 8 | rng.integers(0, 256, (64, 96))
    weights = bits.astype(np.uint16).view(ml_dtypes.bfloat16)
    weights[32:, 32:64] = 0.5  # a compact block among the others
    matrix, expected = packed(ops, weights, "bfloat16"), weights.astype(np.float32)
    assert_same_bits(unpacked(ops, matrix), expected)
    picks = np.eye(96, dtype=np.float32)  # few rows read the compact form, and many an expanded copy
    for rows in (1, 5, 12, 96):
        products = [linear(ops, picks[start : start + rows], matrix) for start in range(0, 96, rows)]
        np.testing.assert_array_equal(np.concatenate(products), expected.T)


def test_float16_saturates_instead_of_overflowing(ops):
    weights = np.array([[1e6, -1e6, 1e-7]], np.float32)
    assert unpacked(ops, packed(ops, weights, "float16")).tolist() == [[65504, -65504, 2**-23]]


def variants(rows, outputs, inputs):
    yield {}
    yield {"norm": normal(4, inputs), "epsilon": 1e-2, "residual": normal(5, rows, outputs)}
    if outputs % 32 == 0:
        yield {"norm": normal(4, inputs), "epsilon": 1e-5, "swiglu": True}


@pytest.mark.parametrize("format", KERNELS)
def test_linear_agrees_with_the_twin(ops, twin, format):
    for outputs, inputs in [(outputs, fitted(inputs, format)) for outputs, inputs in SHAPES]:
        matrix = random_matrix(ops, 2, format, outputs, inputs)
        same = packed(twin, unpacked(ops, matrix), "float32")._replace(format=format)
        for rows in (1, 7, 37):
            x = normal(3, rows, inputs).astype(ml_dtypes.bfloat16).astype(np.float32)  # exact until normed
            x[1:2] = 0
            for options in variants(rows, outputs, inputs):
                ours, theirs = linear(ops, x, matrix, **options), linear(twin, x, same, **options)
                # An activation on the edge between two 8-bit levels may round either way.
                tolerance = 5e-3 if LAYOUTS[format].is_integer else 2e-5
                if options and rounds_to_bfloat16(ops, format):
                    tolerance = 0.05
                np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("format", "half"), [("int8", 128), ("int6", 32), ("int4", 8)])
def test_no_sum_overflows_at_the_extreme_codes(ops, format, half):
    """Every pattern of the lowest and the highest code, against activations that are all alike or sparse."""
    rng = np.random.default_rng(7)
    levels = np.where(rng.random((96, 32)) < np.linspace(0, 1, 96)[:, None], half - 1, -half)
    levels[:, -1] = -half  # so that the scale is 1
    matrix = packed(ops, levels.astype(np.float32), format)
    np.testing.assert_array_equal(unpacked(ops, matrix), levels)
    x = np.concatenate([np.sign(levels), -np.sign(levels), np.ones((96, 32))]).astype(np.float32)
    x = np.concatenate([x * (rng.random(x.shape) < share) for share in (1, 0.5, 0.2)])
    error = np.abs(linear(ops, x, matrix) - x @ levels.T)
    assert (error <= 0.02 * half * np.abs(x).sum(1, keepdims=True)).all()


@pytest.mark.parametrize("format", KERNELS)
def test_a_row_of_linear_is_the_same_bits_in_any_pass(ops, kernels, format):
    for outputs, inputs in [(75, fitted(70, format)), (224, fitted(1100, format))]:
        matrix, x = random_matrix(ops, 2, format, outputs, inputs), normal(3, 301, inputs)
        for options in variants(len(x), outputs, inputs):
            whole = linear(ops, x, matrix, **options)
            passes = [(1, slice(count, 2 * count)) for count in range(1, 34)]
            for threads, rows in [*passes, (2, slice(0, 1)), (2, slice(0, 301)), (5, slice(3, 16))]:
                own = {k: v[rows] if k == "residual" else v for k, v in options.items()}
                assert_same_bits(linear(load_ops(threads, kernels), x[rows], matrix, **own), whole[rows])


@pytest.mark.parametrize("format", KERNELS)
def test_a_damaged_row_does_not_reach_its_batch_mates(ops, format):
    inputs = fitted(45, format)
    matrix, x = random_matrix(ops, 2, format, 40, inputs), normal(3, 5, inputs)
    clean = linear(ops, x, matrix)
    x[2] = np.nan
    assert_same_bits(linear(ops, x, matrix)[[0, 1, 3, 4]], clean[[0, 1, 3, 4]])


def test_the_gate_survives_extreme_inputs(ops):
    weights = np.ones((32, 1), np.float32)
    x = np.array([[-1e4], [-100], [0], [100], [1e4]], np.float32)
    out = linear(ops, x, packed(ops, weights, "float32"), swiglu=True)
    np.testing.assert_allclose(out[:, 0], [0, 0, 0, 1e4, 1e8], rtol=1e-6, atol=1e-20)


def test_take_rows_and_read_memory(ops, twin):
    words = np.random.default_rng(0).integers(-(2**31), 2**31, (4099, 64)).astype(np.int32)
    x = normal(0, 5, 3)
    for each in (ops, twin):
        assert each.read_memory(each.tensor(words)) == np.bitwise_xor.reduce(words, axis=None)
        assert_same_bits(each.take_rows(each.tensor(x), [4, 0, 4]).numpy(), x[[4, 0, 4]])


BAD_CALLS = {
    "matrix has the wrong shape": lambda ops, m: linear(ops, normal(0, 2, 100), m),
    "input has the wrong dtype": lambda ops, m: linear(ops, np.ones((2, 64)), m),
    "input has the wrong number of axes": lambda ops, m: linear(ops, normal(0, 1, 64, 1), m),
    "norm has the wrong shape": lambda ops, m: linear(ops, normal(0, 2, 64), m, norm=normal(0, 63)),
    "add has the wrong": lambda ops, m: linear(ops, normal(0, 2, 64), m, residual=normal(0, 1, 40)),
    "tokens holds an index": lambda ops, m: ops.embed([40], m),
    "index out of range": lambda ops, m: ops.embed([-1], m),
    "must start a panel": lambda ops, m: ops.pack(m, normal(0, 2, 64), 3),
    "source has the wrong shape": lambda ops, m: ops.pack(m, normal(0, 2, 63)),
    "whole blocks of inputs": lambda ops, m: packed(ops, normal(0, 2, 96), "int1"),
    "too many rows": lambda ops, m: ops.pack(m, normal(0, 33, 64), 32),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_operands_raise(message):
    ops = load_ops(1)
    with pytest.raises((ValueError, OSError), match=message):
        BAD_CALLS[message](ops, packed(ops, normal(0, 40, 64), "int8"))
