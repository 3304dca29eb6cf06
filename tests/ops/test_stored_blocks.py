import gguf
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks.cuda.check_products import from_blocks, random_blocks
from predictor.ops.formats import BLOCK_FORMATS, LAYOUTS
from predictor.ops.loading import load_ops
from predictor.ops.operands import MatrixShape
from tests.ops.operands import linear, normal, packed, unpacked

IN_THE_PACKAGE = [kind for kind in BLOCK_FORMATS if kind not in ("Q1_0", "Q2_0", "uint4_32", "uint4_128")]


@pytest.mark.parametrize("kind", IN_THE_PACKAGE)
def test_blocks_keep_the_values_that_gguf_reads(ops, twin, kind):
    format = BLOCK_FORMATS[kind]
    inputs = 11 * LAYOUTS[format].block
    blocks = random_blocks(0, format, 101, inputs)
    blocks[1:3] = random_blocks(1, format, 2, inputs, spread=1e-5)  # subnormal scales
    blocks[3] = 0
    blocks.flags.writeable = False  # as a mapped file is
    expected = gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind])
    for each in (ops, twin):
        assert_array_equal(unpacked(each, from_blocks(each, blocks, format, inputs)), expected)


def test_two_bit_codes_are_read_from_the_lowest_bits(ops, twin):
    block = np.frombuffer(
        np.array(0.5, "<f2").tobytes() + bytes([0b11100100]) + b"\x55" * 14 + b"\x95", np.uint8
    )
    for each in (ops, twin):
        (values,) = unpacked(each, from_blocks(each, block[None], "Q2_0", 64))
        assert values.tolist() == [-0.5, 0, 0.5, 1, *[0] * 59, 0.5]


def test_signs_are_read_from_the_lowest_bit(ops, twin):
    block = np.frombuffer(
        np.array(0.5, "<f2").tobytes() + b"\x02" + bytes(3) + b"\x01" + bytes(10) + b"\x80", np.uint8
    )
    expected = np.full((1, 128), -0.5)
    expected[0, [1, 32, 127]] = 0.5
    for each in (ops, twin):
        assert_array_equal(unpacked(each, from_blocks(each, block[None], "int1", 128)), expected)


@pytest.mark.parametrize("format", BLOCK_FORMATS.values())
def test_blocks_multiply_like_the_twin(ops, twin, format):
    blocks, x = random_blocks(1, format, 75, 512, spread=0.1), normal(2, 9, 512)
    first = {"Q2_K": 16, "Q3_K": 0, "Q6_K": 0}.get(format, 4)
    end = {"Q2_K": 80, "Q3_K": 96, "Q6_K": 192}.get(format, LAYOUTS[format].block_bytes)
    blocks[3:7, first:end] = [[0x80], [0xFF], [0x7F], [0]]  # the largest sums that a group can make
    x[0], x[1] = 1, -1
    ours, theirs = (from_blocks(each, blocks, format, 512) for each in (ops, twin))
    assert_array_equal(unpacked(ops, ours), unpacked(twin, theirs))
    assert_allclose(linear(ops, x, ours), linear(twin, x, theirs), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("format", BLOCK_FORMATS.values())
def test_blocks_take_about_as_much_memory_as_their_file(format):
    ops, shape = load_ops(1), MatrixShape(format, 64, 512)
    assert ops.matrix_bytes(shape) == ops.new_matrices([shape])[0].data.numpy().nbytes
    assert 1 <= ops.matrix_bytes(shape) / random_blocks(0, format, 64, 512).nbytes < 1.04


def test_a_kind_of_block_takes_no_floats():
    with pytest.raises((ValueError, OSError), match="takes only blocks"):
        packed(load_ops(1), normal(0, 32, 256), "Q4_K")


@pytest.mark.parametrize(
    ("format", "inputs", "shape", "first_row", "message"),
    [
        ("int8", 64, (32, 36), 0, "source has the wrong shape"),
        ("int1", 256, (32, 18), 0, "source has the wrong shape"),
        ("int4", 64, (33, 36), 0, "too many rows"),
        ("int4", 64, (1, 36), 1, "must start a panel"),
        ("int4", 40, (32, 18), 0, "does not take blocks"),
        ("int6", 64, (32, 52), 0, "does not take blocks"),
        ("float16", 64, (32, 128), 0, "does not take blocks"),
    ],
)
def test_blocks_that_do_not_fit_raise(format, inputs, shape, first_row, message):
    ops = load_ops(1)
    with pytest.raises((ValueError, OSError), match=message):
        ops.pack_blocks(packed(ops, normal(0, 32, inputs), format), np.zeros(shape, np.uint8), first_row)
