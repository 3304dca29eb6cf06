"""The ops on the KV cache."""

import numpy as np

from benchmarks.cuda.check_products import (
    EPSILON,
    assert_close,
    assert_same,
    normal,
    product,
    random_matrix,
    rms_norm,
    swiglu,
)
from benchmarks.programs import LayerWeights, run_attention, run_layers
from predictor.ops.operands import CacheShape, LowRank, Plan
from predictor.state.batch import Feed, flatten
from predictor.state.draft import Draft

TOLERANCES = {"float16": 4e-3, "float32": 2e-5, "int8": 0.02}


def _as_stored(heads, dtype):
    if dtype != "int8":
        return heads.astype(dtype)
    heads = heads.astype(np.float16).astype(np.float32)
    scale = (np.abs(heads).max(-1, keepdims=True) / 127).astype(np.float16).astype(np.float32)
    return np.rint(heads * (1 / scale)).clip(-127, 127) * scale


class Attention:
    """One layer of a cache, and beside it the reference's own keys and values by (sequence, slot)."""

    def __init__(self, ops, dtype, heads, kv_heads, head_dim, block_size, tokens):
        self.ops, self.heads, self.width = ops, heads, (heads + 2 * kv_heads) * head_dim
        blocks = -(-tokens // block_size)
        self.cache = ops.new_cache(CacheShape(2, kv_heads, head_dim, block_size, dtype), 2 * blocks)
        self.tables = np.random.default_rng(0).permutation(2 * blocks).reshape(2, -1).tolist()
        self.frequencies = np.geomspace(1, 1e-4, head_dim // 2, dtype=np.float32)
        self._stored = np.full((2, blocks * block_size, 2, kv_heads, head_dim), np.nan)

    def feed(self, sequence, start, count, draft=None):
        return Feed([0] * count, start, self.tables[sequence], draft or Draft([]))

    def run(self, qkv, plan, window=0, **variant):
        """`plan` is a Plan, or feeds of sequences 0 and 1 in order."""
        ops, plan = self.ops, plan if isinstance(plan, Plan) else flatten(plan, self.ops).plan
        given = {
            name: ops.tensor(own) if isinstance(own, np.ndarray) else own for name, own in variant.items()
        }
        frequencies = ops.tensor(self.frequencies)
        out = run_attention(
            ops, ops.tensor(qkv), frequencies, plan, self.cache, 1, self.heads, window, **given
        )
        what = f"{self.cache.shape}, {self.heads} heads, window {window}"
        assert_close(
            out.numpy(),
            self.reference(qkv, plan, window, **variant),
            TOLERANCES[self.cache.shape.dtype],
            what,
        )
        return out.numpy()

    def reference(
        self, qkv, plan, window, norms=(None, None), scale=0, soft_cap=0, magnitude=1, long_frequencies=0
    ):
        _, kv_heads, head_dim, _, dtype, _ = self.cache.shape
        rows, extras = plan.rows.numpy(), plan.extras.numpy()
        *rotated, values = np.split(qkv.reshape(len(qkv), -1, head_dim), [self.heads, -kv_heads], 1)
        positions = rows[:, 1].astype(np.float32)[:, None, None]
        angles = np.where(positions < 0, (-1 - positions) * long_frequencies, positions * self.frequencies)
        cos, sin = (turn(angles) * np.where(self.frequencies, magnitude, 1) for turn in (np.cos, np.sin))
        for index, norm in enumerate(norms):
            low, high = np.split(rotated[index] if norm is None else rms_norm(rotated[index], norm), 2, -1)
            rotated[index] = np.concatenate([low * cos - high * sin, high * cos + low * sin], -1)
        self._stored[rows[:, 0], rows[:, 2]] = _as_stored(np.stack([rotated[1], values], 1), dtype)
        out = []
        for queries, (sequence, _, _, prefix, start, count) in zip(rotated[0], rows, strict=True):
            seen = np.concatenate([np.arange(prefix), extras[start : start + count]])[-window:]
            keys, values = self._stored[sequence, seen].transpose(1, 2, 0, 3)
            scores = queries.reshape(kv_heads, -1, head_dim) @ keys.swapaxes(1, 2) * (scale or head_dim**-0.5)
            weights = np.exp(soft_cap * np.tanh(scores / soft_cap) if soft_cap else scores)
            out.append((weights / weights.sum(-1, keepdims=True) @ values).ravel())
        return np.array(out)

    def move(self, moves):
        """Within sequence 0."""
        size = self.cache.shape.block_size
        self.ops.move_slots(
            self.cache, [[self.tables[0][at // size] * size + at % size for at in own] for own in moves]
        )
        for source, target in moves:
            self._stored[0, target] = self._stored[0, source]


def _random_tree(random, count):
    return Draft(
        [0] * count,
        [node - 1 if random.random() < 0.6 else int(random.integers(-1, node)) for node in range(count)],
    )


def _trees_equal_their_paths(own, random, context, window, nodes=9):
    """Sequence 0 holds `context` tokens, and sequence 1 joins the pass."""
    tree, qkv = _random_tree(random, nodes), normal(context, nodes + 4, own.width)
    rows = own.run(qkv, [own.feed(0, context, 1, tree), own.feed(1, 0, 3)], window)
    path = max(tree.paths, key=lambda path: (len(path), path))
    own.move([(context + 1 + node, context + 1 + depth) for depth, node in enumerate(path)])
    after = own.run(qkv[-1:], [own.feed(0, context + 1 + len(path), 1)], window)
    on_path = [0, *(node + 1 for node in path)]
    as_prompt = own.run(qkv[[*on_path, -1]], [own.feed(0, context, len(on_path) + 1)], window)
    assert_same(as_prompt, np.concatenate([rows[on_path], after]))


def check_attention_with_a_cap_and_two_ropes(ops):
    for dtype, head_dim in (("float16", 32), ("float16", 128), ("float32", 32)):
        own = Attention(ops, dtype, 4, 2, head_dim, 16, 80)
        own.frequencies[12:] = 0
        plan = flatten([own.feed(0, 0, 70), own.feed(1, 0, 9)], ops).plan
        rows = plan.rows.numpy().copy()
        rows[70:, 1] = ~rows[70:, 1]
        variant = {"scale": 0.3, "soft_cap": 2.0, "magnitude": 1.2, "long_frequencies": own.frequencies / 3}
        own.run(normal(5, 79, own.width), plan._replace(rows=ops.tensor(rows)), **variant)


def check_attention_of_every_shape(ops):
    random = np.random.default_rng(0)
    for dtype, heads, kv_heads, head_dim, block_size, window in (
        ("float16", 8, 2, 128, 64, 0),
        ("float16", 7, 1, 64, 16, 37),
        ("float16", 2, 2, 6, 48, 64),
        ("float16", 3, 1, 96, 128, 1),
        ("float16", 71, 1, 8, 64, 0),
        ("float16", 2, 1, 256, 32, 0),
        ("float16", 1, 1, 300, 64, 100),
        ("int8", 8, 2, 128, 64, 0),
        ("int8", 6, 3, 24, 16, 37),
        ("int8", 1, 1, 300, 64, 0),
        ("float32", 4, 2, 40, 32, 0),
        ("float32", 1, 1, 146, 16, 65),
    ):
        own = Attention(ops, dtype, heads, kv_heads, head_dim, block_size, 200)
        length = 125 if heads < 64 else 5
        qkv = normal(5, length, own.width)
        whole = own.run(qkv, [own.feed(0, 0, length)], window)  # merged in registers
        first = max(length - 20, 0)
        assert_same(own.run(qkv[first:], [own.feed(0, first, length - first)], window), whole[first:])
        _trees_equal_their_paths(own, random, length, window)


def check_attention_over_long_segments(ops):
    """Across 512 and 8192, where segments grow. A window of 1 fills the cache quickly."""
    own, random = Attention(ops, "float16", 1, 1, 16, 64, 9000), np.random.default_rng(1)
    qkv = normal(6, 8770, own.width)
    own.run(qkv, [own.feed(0, 0, len(qkv))], 1)
    for window in (0, 700):  # the last rows make a prompt that fills a small card, and then a short chunk
        whole = own.run(qkv[-260:], [own.feed(0, len(qkv) - 260, 260)], window)
        assert_same(own.run(qkv[-70:], [own.feed(0, len(qkv) - 70, 70)], window), whole[-70:])
    for context, window in ((8700, 0), (8188, 0), (765, 300), (509, 0)):
        _trees_equal_their_paths(own, random, context, window)


def check_attention_past_the_room_for_partial_results(ops):
    """Rows whose keys are in no order of a tree, and so many that on a small card they are not split."""
    own, random = Attention(ops, "float16", 16, 1, 512, 16, 64), np.random.default_rng(2)
    extras = random.integers(60, size=400)
    rows = [(0, slot, slot, 0, slot // 4, 1) for slot in range(59)] + [(0, 59, 59, 3, 0, len(extras))]

    def plan(rows):
        return Plan(*(ops.tensor(np.array(part, np.int32)) for part in (rows, own.tables, extras)))

    qkv = normal(7, len(rows), own.width)
    whole = own.run(qkv, plan(rows))
    assert_same(own.run(qkv[-2:], plan(rows[-2:])), whole[-2:])


def check_layers(ops):
    """Every optional part, and every way that one kernel's result reaches the next."""
    for formats, dtype, size, inner, head_dim in (
        (("bfloat16", "int4", "int8", "int6"), "float16", 72, 200, 24),
        (("int8", "int4", "bfloat16", "int1"), "float16", 64, 256, 128),
        (("float32", "float16", "float16", "bfloat16"), "float16", 50, 37, 10),
        (("int4", "float32", "float16", "float16"), "float16", 40, 48, 160),
        (("float32",) * 4, "float32", 4200, 16, 12),
    ):
        own = Attention(ops, dtype, 4, 2, head_dim, 16, 100)
        shapes = [(own.width, size), (size, 4 * head_dim), (2 * -(-inner // 16) * 16, size), (size, inner)]
        matrices = [random_matrix(ops, seed, format, *shapes[seed]) for seed, format in enumerate(formats)]
        adapters = [
            LowRank(random_matrix(ops, 5, dtype, 8, inputs), random_matrix(ops, 6, dtype, outputs, 8))
            for outputs, inputs in shapes
        ]
        norm, bias, *head_norms = (
            1 + normal(7, length) / 4 for length in (size, own.width, head_dim, head_dim)
        )
        plain = LayerWeights(ops.tensor(norm), *matrices[:2], ops.tensor(norm), *matrices[2:])
        varied = LayerWeights(*plain[:6], *map(ops.tensor, (bias, *head_norms)), 9, tuple(adapters))
        count = 70 if size < 100 else 3
        feeds = [own.feed(0, 0, count), own.feed(1, 0, 2, Draft([0, 0, 0], [-1, -1, 1]))]
        plan, x = flatten(feeds, ops).plan, normal(8, count + 5, size)
        frequencies = ops.tensor(own.frequencies)
        out = run_layers(
            ops, ops.tensor(x), [plain, varied], 4, frequencies, EPSILON, plan, own.cache
        ).numpy()
        for is_varied in (False, True):
            qkv, attention_out, gate_up, down = zip(
                matrices, adapters if is_varied else [None] * 4, strict=True
            )
            heads = product(ops, rms_norm(x, norm), *qkv) + bias * is_varied
            attended = own.reference(heads, plan, 9 * is_varied, head_norms if is_varied else (None, None))
            x = x + product(ops, attended, *attention_out)
            x = x + product(ops, swiglu(product(ops, rms_norm(x, norm), *gate_up))[:, :inner], *down)
        # One activation that rounds the other way moves everything after it.
        assert_close(out, x, 2e-4 if dtype == "float32" else 0.1, str(formats))
        assert np.std(out - x) < 0.005 * np.std(x), formats
