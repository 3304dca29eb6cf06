import numpy as np
import pytest

from benchmarks.programs import LayerWeights, run_attention, run_layers
from predictor.ops.loading import load_ops
from predictor.ops.operands import CacheShape, Plan
from predictor.state.batch import Feed, flatten
from predictor.state.cache_groups import CacheGroup
from predictor.state.draft import NO_DRAFT, Draft
from predictor.state.kv_cache import KVCache
from tests.internals import fill_with_nan
from tests.ops.operands import (
    FORMATS,
    assert_same_bits,
    low_rank,
    normal,
    packed,
    rounds_to_bfloat16,
    varied_layers,
)

# heads, KV heads, head size, block size
LAYOUTS = [(3, 3, 8, 16), (6, 2, 24, 48), (9, 3, 64, 64), (7, 1, 128, 32), (2, 1, 2, 16), (2, 2, 80, 256)]
LONGEST = 340
# Windows that end among a tree's nodes, within a chunk, and beyond one.
WINDOWS = [1, 3, 50, 128, 130, 200]
each_setting = pytest.mark.parametrize(
    ("layout", "dtype", "window"),
    [
        *((layout, dtype, 0) for layout in LAYOUTS for dtype in ("float16", "float32", "int8")),
        *zip(LAYOUTS, ["float16", "float32"] * 3, WINDOWS, strict=True),
        (LAYOUTS[2], "int8", 50),
    ],
    ids=str,
)


class Bench:
    """Two sequences on shuffled blocks of a cache full of NaN. A token picks a fixed random input row."""

    def __init__(self, ops, layout, dtype, window=0):
        self.window = window
        self.ops, (self.heads, kv_heads, head_dim, block_size) = ops, layout
        width = -(-LONGEST // block_size)
        self.cache = KVCache(
            [CacheGroup(ops, CacheShape(2, kv_heads, head_dim, block_size, dtype), 2 * width)]
        )
        self.storage = self.cache.groups[0].storage
        fill_with_nan(self.storage)
        self.tables = np.random.default_rng(0).permutation(2 * width).reshape(2, width).tolist()
        self.inputs = normal(1, 2 * LONGEST, (self.heads + 2 * kv_heads) * head_dim)
        self.frequencies = ops.tensor((1e4 ** -np.linspace(0, 1, head_dim // 2)).astype(np.float32))

    def feed(self, tokens, start=0, draft=NO_DRAFT, sequence=0):
        return Feed(list(tokens), start, self.tables[sequence], draft)

    def run(self, *feeds):
        batch = flatten(feeds, self.ops)
        return self.attend(self.inputs[batch.tokens], batch.plan)

    def attend(self, qkv, plan, layer=1):
        operands = self.ops.tensor(qkv), self.frequencies, plan, self.storage
        return run_attention(self.ops, *operands, layer, self.heads, self.window).numpy()


def random_tree(seed, size=24):
    rng = np.random.default_rng(seed)
    parents = [rng.integers(max(-1, node - 4), node) for node in range(size)]
    return Draft(rng.integers(LONGEST, 2 * LONGEST, size), parents)


@each_setting
def test_attention_agrees_with_the_twin(ops, twin, layout, dtype, window):
    def story(bench):
        tree = random_tree(0)
        yield bench.run(bench.feed(range(123)), bench.feed(range(200, 210), sequence=1))
        yield bench.run(bench.feed([123], 123, tree), bench.feed([7, 8], 10, random_tree(1), sequence=1))
        bench.cache.keep_path(bench.tables[0], 124, tree.paths[-1])
        yield bench.run(bench.feed(range(140), 124 + len(tree.paths[-1])))

    benches = Bench(ops, layout, dtype, window), Bench(twin, layout, dtype, window)
    tolerance = {"float32": 2e-5, "float16": 1e-3, "int8": 0.01}[
        dtype
    ]  # a key on an edge may round either way
    for ours, theirs in zip(*map(story, benches), strict=True):
        assert np.abs(ours - theirs).mean() < 1e-4
        np.testing.assert_allclose(ours, theirs, atol=tolerance, equal_nan=False)


@each_setting
def test_chunks_batch_mates_and_threads_change_no_bit(ops, kernels, layout, dtype, window):
    bench = Bench(ops, layout, dtype, window)
    whole = bench.run(bench.feed(range(325)))
    for threads in (1, 3):
        bench, start = Bench(load_ops(threads, kernels), layout, dtype, window), 0
        for count in range(1, 26):
            mates = [bench.feed(range(400, 400 + count % 3), sequence=1)] if count % 3 else []
            out = bench.run(*mates, bench.feed(range(start, start + count), start))
            assert_same_bits(out[-count:], whole[start : start + count])
            start += count


@pytest.mark.no_cover
@each_setting
def test_a_tree_node_equals_its_path_run_as_plain_steps(ops, layout, dtype, window):
    for length in (1, 13, 60, 122, 127, 128, 251):
        bench, tree = Bench(ops, layout, dtype, window), random_tree(length)
        prompts = [
            bench.feed(range(length), draft=draft, sequence=i) for i, draft in enumerate([tree, NO_DRAFT])
        ]
        nodes = bench.run(*prompts)[length:]
        for path in tree.paths[::-3][::-1]:
            for depth, node in enumerate(path):
                step = bench.run(bench.feed([tree.tokens[node]], length + depth, sequence=1))
                assert_same_bits(step[0], nodes[node])
        bench.cache.keep_path(bench.tables[0], length, path)
        moved, plain = bench.run(*(bench.feed([5], length + len(path), sequence=i) for i in (0, 1)))
        assert_same_bits(moved, plain)


def test_a_window_counts_the_row_itself(ops, twin):
    """With equal keys, a row's result is the mean of the values that it sees."""
    qkv = np.zeros((140, 4, 2), np.float32)
    qkv[:, 3] = np.arange(140)[:, None]
    for each in (ops, twin):
        bench = Bench(each, LAYOUTS[4], "float32", window=5)
        out = bench.attend(qkv.reshape(140, -1), flatten([bench.feed(range(140))], each).plan)
        np.testing.assert_allclose(
            out[:, 0], [np.mean(range(max(0, i - 4), i + 1)) for i in range(140)], 1e-5, 1e-6
        )


def test_chunks_before_a_window_are_never_read(ops):
    full, late = (Bench(ops, LAYOUTS[1], "float16", window=20) for _ in range(2))
    expected = full.run(full.feed(range(300)))
    assert_same_bits(late.run(late.feed(range(128, 300), 128))[19:], expected[147:])


def test_rows_of_a_block_may_see_each_other(ops, twin):
    rows = [[0, i, i, i + 1, 0, 0] for i in range(3)] + [[0, 2 + i, 3 + i, 2, 0, 3] for i in range(3)]
    outs = []
    for each in (ops, twin):
        bench = Bench(each, LAYOUTS[1], "float32")
        plan = Plan(*(each.tensor(np.array(part, np.int32)) for part in (rows, [[1]], [3, 4, 5])))
        outs.append(bench.attend(bench.inputs[:6], plan))
    np.testing.assert_allclose(*outs, atol=1e-5, equal_nan=False)


def run_plain_layers(ops, format, counts):
    hidden, inner, bench = 40, 48, Bench(ops, LAYOUTS[1], "float32")

    def layer(seed):
        shapes = [(240, hidden), (hidden, 144), (2 * inner, hidden), (hidden, inner)]
        qkv, out, gate_up, down = (packed(ops, normal(seed, *s) / s[1] ** 0.5, format) for s in shapes)
        norms = [ops.tensor(1 + row / 9) for row in normal(seed, 2, hidden)]
        return LayerWeights(norms[0], qkv, out, norms[1], gate_up, down)

    return run_stack(bench, [layer(0), layer(1)], counts)


def run_stack(bench, layers, counts):
    ops, settings = bench.ops, (bench.heads, bench.frequencies, 1e-5)
    x, outs = normal(9, sum(counts), layers[0].qkv.inputs), []
    for rows in np.split(np.arange(len(x)), np.cumsum(counts)[:-1]):
        plan = flatten([bench.feed(rows, rows[0])], ops).plan
        outs.append(run_layers(ops, ops.tensor(x[rows]), layers, *settings, plan, bench.storage).numpy())
    return np.concatenate(outs)


@pytest.mark.parametrize("format", [format for format in FORMATS if format != "int1"])
def test_layers_agree_with_the_twin_and_across_passes(ops, kernels, twin, format):
    whole, theirs = run_plain_layers(ops, format, [153]), run_plain_layers(twin, format, [153])
    tolerance = 0.02 if "int" in format else 0.005 if rounds_to_bfloat16(ops, format) else 1e-5
    assert np.linalg.norm(whole - theirs) < np.linalg.norm(theirs) * tolerance
    assert_same_bits(run_plain_layers(load_ops(2, kernels), format, range(1, 18)), whole)


@pytest.mark.parametrize(
    ("formats", "sizes", "layout", "tolerance"),
    [
        (["float32"] * 4, (40, 48), LAYOUTS[1], 1e-5),
        (["int1"] * 4, (128, 256), (2, 1, 64, 16), 0.02),
        (["int4", "float16", "int1", "int8"], (128, 48), LAYOUTS[0], 0.02),
    ],
    ids=["float32", "int1", "mixed"],
)
def test_varied_layers_agree_with_the_twin_and_across_passes(
    ops, kernels, twin, formats, sizes, layout, tolerance
):
    def run(each, counts):
        return run_stack(
            Bench(each, layout, "float32"), varied_layers(each, formats, *sizes, *layout[:3]), counts
        )

    whole, theirs = run(ops, [153]), run(twin, [153])
    assert np.linalg.norm(whole - theirs) < np.linalg.norm(theirs) * tolerance
    assert_same_bits(run(load_ops(2, kernels), range(1, 18)), whole)


BAD_PARTS = {
    "bias has the wrong shape": lambda ops, layer: {"qkv_bias": layer.key_norm},
    "query_norm has the wrong shape": lambda ops, layer: {"query_norm": layer.qkv_bias},
    "key_norm has the wrong dtype": lambda ops, layer: {"key_norm": ops.tensor(np.ones(24))},
    "window must not be negative": lambda ops, layer: {"window": -1},
    "adapter's down has the wrong shape": lambda ops, layer: {
        "adapters": (low_rank(ops, layer.attention_out, 2), None, None, None)
    },
}


@pytest.mark.parametrize("message", BAD_PARTS)
def test_a_bad_part_of_a_layer_raises(message):
    bench = Bench(load_ops(1), LAYOUTS[1], "float16")
    layer = varied_layers(bench.ops, ["float32"] * 4, 40, 48, *LAYOUTS[1][:3])[0]
    with pytest.raises((ValueError, OSError), match=message):
        run_stack(bench, [layer._replace(**BAD_PARTS[message](bench.ops, layer))], [1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rows": [[1, 0, 0, 1, 0, 0]]}, "missing sequence"),
        ({"rows": [[0, 0, 16, 1, 0, 0]]}, "past its block table"),
        ({"rows": [[0, 0, 0, 17, 0, 0]]}, "past its block table"),
        ({"rows": [[0, 0, 0, 0, 0, 0]]}, "sees nothing"),
        ({"rows": [[0, 0, 0, 1, 1, 1]]}, "past the extra slots"),
        ({"rows": [[0, 0, 0, 1, 0]]}, "wrong shape"),
        ({"tables": [[44]]}, "out of range"),
        ({"extras": [16]}, "out of range"),
        ({"layer": 2}, "not in the cache"),
        ({"width": 71}, "wrong shape"),
    ],
)
def test_a_bad_plan_raises(change, message):
    bench = Bench(load_ops(1), LAYOUTS[0], "float16")
    given = {"rows": [[0, 0, 0, 1, 0, 0]], "tables": [[0]], "extras": [0], "layer": 0, "width": 72} | change
    plan = Plan(*(bench.ops.tensor(np.array(given[name], np.int32)) for name in Plan._fields))
    with pytest.raises((ValueError, OSError), match=message):
        bench.attend(normal(0, 1, given["width"]), plan, given["layer"])


def test_a_move_outside_the_cache_raises():
    bench = Bench(load_ops(1), LAYOUTS[0], "float16")
    with pytest.raises((ValueError, OSError), match="out of range"):
        bench.ops.move_slots(bench.storage, [(0, 44 * 16)])
