"""The ops on matrices and rows."""

import ml_dtypes
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks.programs import run_linear
from predictor.ops.blocks import decode
from predictor.ops.formats import BLOCK_FORMATS, FROM_FLOATS, LAYOUTS
from predictor.ops.operands import LowRank, MatrixShape, round_up

EPSILON = 1e-5
KINDS = {format: kind for kind, format in BLOCK_FORMATS.items()}
# One for each kernel of the product.
KERNELS = (*FROM_FLOATS, "Q2_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS")


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def assert_close(actual, expected, atol, message=""):
    assert_allclose(actual, expected, atol=atol, equal_nan=False, err_msg=message)


def assert_same(actual, expected, message=""):
    assert not np.isnan(expected).any(), message
    assert_array_equal(actual, expected, message)


def rounded(x, format):
    """To the type that a matrix of this format is multiplied in."""
    return x.astype(format if format.startswith("float") else ml_dtypes.bfloat16).astype(np.float32)


def fitted(inputs, format):
    """The fewest inputs, from this many up, that the format can have."""
    return inputs if format in FROM_FLOATS and format != "int1" else round_up(inputs, LAYOUTS[format].block)


def rms_norm(x, weight):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + np.float32(EPSILON)) * weight


def silu(x):
    return x / (1 + np.exp(-x))


def swiglu(x, function=silu):
    gate, up = (half.reshape(len(x), -1) for half in np.split(x.reshape(len(x), -1, 32), 2, -1))
    return function(gate) * up


def packed(ops, weights, format):
    (matrix,) = ops.new_matrices([MatrixShape(format, *weights.shape)])
    ops.pack(matrix, weights)
    return matrix


def random_blocks(seed, format, outputs, inputs, spread=1.0):
    """With every code, and scales of both signs. Their weights are about `spread` in size."""
    layout, random = LAYOUTS[format], np.random.default_rng(seed)
    blocks = random.integers(0, 256, (outputs * inputs // layout.block, layout.block_bytes), np.uint8)
    first = {"Q2_K": 80, "Q3_K": 108, "Q6_K": 208}.get(format, 0)
    halves = blocks[:, first : first + (4 if layout.has_offsets and format[0] == "Q" else 2)]
    if format == "MXFP4":
        blocks[:, 0] = 125 + int(np.log2(spread)) + blocks[:, 0] % 3
        return blocks.reshape(outputs, -1)
    blocks[:, 2] %= np.uint8(17) if format.startswith("uint") else np.uint8(255)
    scales = random.choice([-1, 1], size := (len(blocks), halves.shape[1] // 2)) * random.uniform(
        0.8, 1, size
    )
    halves[:] = scales.astype("<f2").view(np.uint8)
    halves[:] = (scales * spread / decode(blocks[:64], KINDS[format]).std()).astype("<f2").view(np.uint8)
    return blocks.reshape(outputs, -1)


def from_blocks(ops, blocks, format, inputs):
    (matrix,) = ops.new_matrices([MatrixShape(format, len(blocks), inputs)])
    for start in reversed(range(0, len(blocks), 64)):
        ops.pack_blocks(matrix, blocks[start : start + 64], start)
    return matrix


def random_matrix(ops, seed, format, outputs, inputs):
    if format not in FROM_FLOATS:
        return from_blocks(
            ops, random_blocks(seed, format, outputs, inputs, 0.5 * inputs**-0.5), format, inputs
        )
    return packed(ops, normal(seed, outputs, inputs) / np.float32(inputs**0.5), format)


def stored(ops, matrix):
    return ops.embed(range(matrix.outputs), matrix).numpy()


def as_multiplied(weights, format):
    """An integer weight is its level times its scale, both in bfloat16, and is rounded to that again."""
    if not LAYOUTS[format].is_integer:
        return weights
    if format not in (*FROM_FLOATS, "Q2_0"):  # its scales are held in bfloat16
        return rounded(weights, format)
    outputs, inputs = weights.shape
    groups = np.pad(weights, ((0, 0), (0, -inputs % 32))).reshape(outputs, -1, 32).astype(np.float64)
    # Every float16 is a whole multiple of 2^-24, so a group's common divisor serves as its scale.
    scales = np.gcd.reduce((groups * 2**24).astype(np.int64), -1, keepdims=True) / 2**24
    levels = np.divide(groups, scales, out=np.zeros(groups.shape), where=scales > 0)
    return rounded(levels * rounded(scales, format), format).reshape(outputs, -1)[:, :inputs]


def product(ops, x, matrix, adapter=None):
    """The reference."""
    x = rounded(x, matrix.format)
    out = x.astype(np.float64) @ as_multiplied(stored(ops, matrix), matrix.format).T
    return out + product(ops, product(ops, x, adapter.down), adapter.up) if adapter else out


def linear(ops, x, matrix, **options):
    tensors = {name: ops.tensor(own) if isinstance(own, np.ndarray) else own for name, own in options.items()}
    return run_linear(ops, ops.tensor(x), matrix, epsilon=EPSILON, **tensors).numpy()


def check_pack_and_embed(ops):
    for format in FROM_FLOATS:
        weights = normal(0, 77, fitted(2100, format))
        values = stored(ops, packed(ops, weights, format))
        if format == "int1":
            scales = np.abs(weights).reshape(77, -1, 128).mean(-1).repeat(128, -1)
            assert_allclose(values, np.sign(weights) * scales, rtol=1e-3)
        elif format.startswith("int"):
            # Even rounding of a normal group leaves an error of about 1.3 / 2^bits.
            assert np.std(values - weights) < 1.5 / 2 ** int(format[3:]), format
        else:
            assert_same(values, rounded(weights, format), format)


def check_stored_blocks(ops):
    for kind, format in BLOCK_FORMATS.items():
        inputs = 3 * LAYOUTS[format].block
        blocks = random_blocks(11, format, 31, inputs)
        matrix, weights = from_blocks(ops, blocks, format, inputs), decode(blocks, kind)
        if format in (*FROM_FLOATS, "Q2_0", "MXFP4"):
            assert_same(stored(ops, matrix), weights, format)
        else:  # a scale and an offset are each rounded to 8 bits
            largest = np.abs(weights).reshape(-1, 32).max(1).repeat(32).reshape(weights.shape)
            assert (np.abs(stored(ops, matrix) - weights) <= largest / 100).all(), format
        x = normal(13, 2, inputs)
        assert_close(linear(ops, x, matrix), product(ops, x, matrix), 2e-3, format)


def check_every_tile_of_rows(ops):
    for format in KERNELS:
        outputs, inputs = (150, 300) if format in FROM_FLOATS else (40, 256)
        matrix = random_matrix(ops, 1, format, outputs, fitted(inputs, format))
        x, residual = normal(2, 270, matrix.inputs), normal(3, 270, outputs)
        whole = linear(ops, x, matrix)
        assert_close(whole, product(ops, x, matrix), 5e-5, format)
        for count in (1, 9, 17, 33, 65):
            rows = slice(count, 2 * count)
            assert_same(
                linear(ops, x[rows], matrix, residual=residual[rows]), (whole + residual)[rows], format
            )


def check_parts(ops):
    """Eight parts of unequal length."""
    for format in FROM_FLOATS:
        matrix = random_matrix(ops, 4, format, 37, fitted(4700, format))
        x, norm = 3 * normal(5, 35, matrix.inputs), 1 + normal(6, matrix.inputs) / 8
        whole = linear(ops, x, matrix)
        assert_close(whole, product(ops, x, matrix), 2e-4, format)
        assert_same(linear(ops, x[7:8], matrix), whole[7:8], format)
        # A last-bit difference in the norm may round an activation the other way.
        assert_close(linear(ops, x[:2], matrix, norm=norm), product(ops, rms_norm(x[:2], norm), matrix), 5e-3)
        x[1, 40] = np.nan
        assert np.isnan(linear(ops, x[:3], matrix)).mean(-1).tolist() == [0, 1, 0], format


def check_wide_matrices(ops):
    """Blocks of four and of three tiles, the last one ragged, with more stages than the ring holds."""
    formats, inputs, tile_counts, row_counts = FROM_FLOATS, 4096, (401, 301), (1, 16, 32, 64)
    if ops.name == "emulated":  # it has four multiprocessors
        formats, inputs, tile_counts, row_counts = ("bfloat16", "int6"), 896, (13, 11), (1, 17)
    for format in formats:
        weights = normal(7, 5 * 64, inputs) / 64  # five tiles, repeated, so that the reference is quick
        x = normal(8, max(row_counts), inputs)
        expected = product(ops, x, packed(ops, weights, format))
        for tiles in tile_counts:
            (matrix,) = ops.new_matrices([MatrixShape(format, 64 * tiles, inputs)])
            for first in range(0, matrix.outputs, len(weights)):
                ops.pack(matrix, weights[: matrix.outputs - first], first)
            whole = linear(ops, x, matrix)
            assert_close(whole, np.tile(expected, tiles // 5 + 1)[:, : matrix.outputs], 2e-4, format)
            for count in row_counts[:-1]:
                assert_same(linear(ops, x[:count], matrix), whole[:count], format)


def check_gates_and_adapters(ops):
    x, norm = normal(14, 11, 75), 1 + normal(15, 75) / 8
    for format, own, rank in (
        ("int4", "float16", 5),
        ("float16", "float16", 70),
        ("bfloat16", "float32", 32),
    ):
        matrix = random_matrix(ops, 19, format, 96, 75)
        adapter = LowRank(random_matrix(ops, 17, own, rank, 75), random_matrix(ops, 18, own, 96, rank))
        for beside in (None, adapter):
            expected = product(ops, rms_norm(x, norm), matrix, beside)
            whole = linear(ops, x, matrix, norm=norm, adapter=beside)
            assert_close(whole, expected, 2e-3, format)
            assert_same(linear(ops, x[9:10], matrix, norm=norm, adapter=beside), whole[9:10], format)
            assert_close(linear(ops, x, matrix, norm=norm, adapter=beside, swiglu=True), swiglu(whole), 1e-5)


def check_rows_and_staging(ops):
    words = normal(8, 21, 64).view(np.int32)
    assert ops.read_memory(ops.tensor(words)) == np.bitwise_xor.reduce(words, None)
    # Calls are queued with no wait between them.
    x = normal(9, 5, 300)
    source = ops.tensor(x)
    for first, out in enumerate([ops.take_rows(source, [first, first + 1]) for first in range(4)]):
        assert_same(out.numpy(), x[first : first + 2])
