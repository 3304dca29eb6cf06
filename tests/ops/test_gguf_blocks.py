import gguf
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from predictor.ops.loading import load_ops
from predictor.ops.operands import GGUF_BLOCKS, MatrixShape
from tests.ops.operands import from_blocks, linear, normal, packed, random_blocks, unpacked


@pytest.mark.parametrize(("format", "kind"), [("int8", "Q8_0"), ("int4", "Q4_0")])
def test_blocks_keep_the_values_that_gguf_reads(ops, twin, format, kind):
    blocks = random_blocks(0, format, 101, 96)
    blocks.flags.writeable = False  # as a mapped file is
    expected = gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind])
    for each in (ops, twin):
        assert_array_equal(unpacked(each, from_blocks(each, blocks, format, 96)), expected)


def test_signs_are_read_from_the_lowest_bit(ops, twin):
    block = np.frombuffer(
        np.array(0.5, "<f2").tobytes() + b"\x02" + bytes(3) + b"\x01" + bytes(10) + b"\x80", np.uint8
    )
    expected = np.full((1, 128), -0.5)
    expected[0, [1, 32, 127]] = 0.5
    for each in (ops, twin):
        assert_array_equal(unpacked(each, from_blocks(each, block[None], "int1", 128)), expected)


@pytest.mark.parametrize("format", GGUF_BLOCKS)
def test_blocks_multiply_like_the_twin(ops, twin, format):
    blocks, x = random_blocks(1, format, 75, 384), normal(2, 9, 384)
    blocks[3:6, 2:18] = [[0x80], [0xFF], [0]]  # the largest sums that a group can make
    x[0], x[1] = 1, -1
    ours, theirs = (from_blocks(each, blocks, format, 384) for each in (ops, twin))
    assert_array_equal(unpacked(ops, ours), unpacked(twin, theirs))
    assert_allclose(linear(ops, x, ours), linear(twin, x, theirs), rtol=1e-5, atol=1e-4)


def test_int1_takes_as_much_memory_as_its_file(ops):
    shape = MatrixShape("int1", 64, 384)
    assert ops.matrix_bytes(shape) == ops.new_matrices([shape])[0].data.numpy().nbytes == 64 * 384 * 1.125 / 8


@pytest.mark.parametrize(
    ("format", "inputs", "shape", "first_row", "message"),
    [
        ("int8", 64, (32, 36), 0, "source has the wrong shape"),
        ("int1", 256, (32, 18), 0, "source has the wrong shape"),
        ("int4", 64, (33, 36), 0, "too many rows"),
        ("int4", 64, (1, 36), 1, "must start a panel"),
        ("int4", 40, (32, 18), 0, "does not take GGUF blocks"),
        ("int6", 64, (32, 52), 0, "does not take GGUF blocks"),
        ("float16", 64, (32, 128), 0, "does not take GGUF blocks"),
    ],
)
def test_blocks_that_do_not_fit_raise(format, inputs, shape, first_row, message):
    ops = load_ops(1)
    with pytest.raises((ValueError, OSError), match=message):
        ops.pack_blocks(packed(ops, normal(0, 32, inputs), format), np.zeros(shape, np.uint8), first_row)
