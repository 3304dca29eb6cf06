"""The emulated CUDA ops, through their Paddle bindings, against the plain twins."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks.cuda.check_products import as_multiplied, fitted, from_blocks, random_blocks, rounded
from benchmarks.programs import run_attention, run_layers, run_linear
from predictor.ops import program as code
from predictor.ops.formats import FROM_FLOATS
from predictor.ops.framework import share
from predictor.ops.loading import load_ops
from predictor.ops.operands import CacheShape, MatrixShape, Sampling
from predictor.ops.plain import PlainOps
from predictor.ops.plain_program import Interpreter
from predictor.ops.row_settings import RowSettings
from predictor.state.batch import Feed, flatten
from predictor.state.draft import Draft
from tests.ops.operands import (
    linear,
    low_rank,
    normal,
    packed,
    unpacked,
    varied_layers,
)

pytestmark = pytest.mark.cuda


class GpuRounding(Interpreter):
    def product(self, x, own):
        x = share(rounded(x.numpy(), own.matrix.format))
        weights = share(as_multiplied(own.matrix.data.numpy(), own.matrix.format))
        return super().product(x, own._replace(matrix=own.matrix._replace(data=weights, format="float32")))


class RoundingAsTheGpu(PlainOps):
    """The twin, with a product's operands rounded as the tensor cores get them."""

    interpreter = GpuRounding


@pytest.fixture(params=[False, True], ids=["forward", "reversed"])
def both(request, ops, controls):
    controls.is_reversed = request.param
    return lambda work: [work(own) for own in (ops, RoundingAsTheGpu(1))]


@pytest.mark.parametrize("format", FROM_FLOATS)
def test_matrix_ops(both, format):
    inputs = fitted(75, format)
    weights = normal(0, 96, inputs) / 8

    def work(ops):
        (matrix,) = ops.new_matrices([MatrixShape(format, 96, inputs)])
        for first, dtype in ((0, np.float32), (32, np.float16), (64, ml_dtypes.bfloat16)):
            ops.pack(matrix, weights[first : first + 32].astype(dtype), first)
        x, norm, residual = map(
            ops.tensor, (normal(1, 11, inputs), 1 + normal(2, inputs) / 8, normal(3, 11, 96))
        )
        results = (
            ops.embed(range(96), matrix),
            run_linear(ops, x, matrix, residual=residual),
            ops.take_rows(run_linear(ops, x, matrix, norm=norm, epsilon=1e-5, swiglu=True), [7, 0, 7]),
        )
        return [result.numpy() for result in results]

    # In int8 the twin may break a near tie between two scales otherwise.
    tolerance = {"float32": 1e-5, "int8": 3e-2}.get(format, 1e-4)
    for ours, twin in zip(*both(work), strict=True):
        assert_allclose(ours, twin, atol=tolerance)


@pytest.mark.parametrize("format", ["int8", "int4", "int1", "Q2_0", "MXFP4"])
def test_gguf_blocks(both, format):
    blocks = random_blocks(0, format, 70, 256)
    assert_array_equal(*both(lambda ops: unpacked(ops, from_blocks(ops, blocks, format, 256))))


def test_an_adapter(both):
    def work(ops):
        matrix = packed(ops, normal(0, 45, 75) / 8, "int4")
        return linear(ops, normal(1, 3, 75), matrix, adapter=low_rank(ops, matrix, 3))

    assert_allclose(*both(work), atol=1e-4)


def test_varied_layers_over_a_tree(both):
    def work(ops):
        layers = varied_layers(ops, ["float32"] * 4, 40, 48, 4, 2, 8)
        settings = (4, ops.tensor(np.float32([1, 0.3, 0.1, 0])), 1e-2)
        plan = flatten([Feed([0] * 11, 0, [0], Draft([1, 2, 3], [-1, -1, 1]))], ops).plan
        cache = ops.new_cache(CacheShape(2, 2, 8, 16, "float32"), 1)
        return run_layers(ops, ops.tensor(normal(9, 14, 40)), layers, *settings, plan, cache).numpy()

    assert_allclose(*both(work), atol=5e-5, equal_nan=False)


@pytest.mark.parametrize("dtype", ["float16", "float32", "int8"])
def test_attention_over_a_tree_and_after_a_move(both, dtype):
    tree = Draft([1, 2, 3, 4, 5], [-1, -1, 0, 1, 3])

    def work(ops):
        cache, outputs = ops.new_cache(CacheShape(2, 2, 24, 16, dtype), 5), []
        frequencies = ops.tensor(np.geomspace(1, 1e-3, 12, dtype=np.float32))

        def attend(*feeds):
            batch = flatten(feeds, ops)
            qkv = ops.tensor(normal(len(outputs), len(batch.tokens), 10 * 24))
            outputs.append(run_attention(ops, qkv, frequencies, batch.plan, cache, 1, 6).numpy())

        attend(Feed([0] * 14, 0, [3, 1], tree), Feed([0] * 17, 0, [0, 4]))
        ops.move_slots(cache, [(63, 62), (17, 63), (18, 16)])
        attend(Feed([0], 17, [3, 1]), Feed([0], 17, [0, 4], tree))
        return np.concatenate(outputs)

    assert_allclose(
        *both(work), atol={"float32": 1e-5, "float16": 2e-3, "int8": 0.04}[dtype], equal_nan=False
    )


def test_sample(both):
    filters = [(0, 0, 1, 0), (1, 0, 1, 0), (0.7, 9, 0.8, 0), (1.5, 100, 0.95, 0.01), (1, 0, 0, 0)]
    spans = (0, 20, 20, 30, 50, 2, 52, 3, 55, 2, 57, 2, 1)
    settings = [
        RowSettings(*own, 1.2, 0.3, 0.1, row, 7, *spans, 0.5 * (row % 2), row // 2, row % 3)
        for row, own in enumerate(filters)
    ]
    pool = np.random.default_rng(0).integers(0, 700, 60, np.int32)
    masks = np.random.default_rng(1).integers(-(2**31), 2**31, (2, 22), np.int32)
    inputs = (2 * normal(4, 5, 700), np.array(settings, np.float64), pool, np.float64([0, 9, 8]), masks)
    ours, twin = both(lambda ops: ops.sample(Sampling(*map(ops.tensor, inputs), 4, 3)).numpy())
    assert_array_equal(ours[..., 0], twin[..., 0])
    assert_allclose(ours, twin, atol=1e-5)


def test_top_and_lookup_do_not_wait(ops, controls):
    """Against the CPU kernels, which pass over a NaN in the same way."""
    x, table = normal(0, 2, 4100), normal(1, 50, 40)
    x[0, 7], x[1, :4097] = np.nan, -np.inf

    def work(ops):
        top, tokens = code.Value(1, 6), ops.tensor(np.arange(4100, dtype=np.float32) % 50)
        steps = [code.Input(4100, 0), code.Top(6, code.Value(0, 4100), tokens)]
        lookup = code.Lookup(40, top, packed(ops, table, "bfloat16"))
        program, call = (
            code.Program([*steps, lookup], top, code.Value(2, 40)),
            code.Call(inputs=[ops.tensor(x)]),
        )
        ops.run(program, call)  # scratch memory is allocated once
        controls.synchronisations = 0
        results = ops.run(program, call)
        assert controls.synchronisations == 0
        return np.hstack([own.numpy() for own in results])

    assert_allclose(work(ops), work(load_ops(device="cpu")), atol=1e-5, equal_nan=False)


def test_read_memory(both):
    words = normal(5, 37, 64).view(np.int32)
    assert both(lambda ops: ops.read_memory(ops.tensor(words))) == [np.bitwise_xor.reduce(words, None)] * 2


def test_wait_synchronises(ops, controls):
    before = controls.synchronisations
    ops.wait()
    assert controls.synchronisations > before


def test_an_index_out_of_range_never_reaches_a_kernel(ops):
    with pytest.raises(OSError, match="rows holds an index out of range"):
        ops.take_rows(ops.tensor(normal(0, 2, 4)), [2])
