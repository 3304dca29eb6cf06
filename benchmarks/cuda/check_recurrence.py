"""The recurrent instructions, and those that draft without a wait, on any ops and against NumPy."""

import random

import numpy as np

from predictor.ops import program as code
from predictor.ops.operands import NOWHERE, MatrixShape, Recurrence, StateShape, level, round_up
from predictor.state.batch import Feed, flatten
from predictor.state.draft import NO_DRAFT, Draft
from predictor.state.state_group import StateGroup

VOCABULARY = 50


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


class Layer:
    """A convolution and then a delta rule, on a random row for each token."""

    def __init__(self, ops, seed, key_heads, key_dim, value_heads, value_dim, taps, is_tiled, has_silu):
        normal = lambda *shape: np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)  # noqa: E731
        self._ops, self._has_silu = ops, has_silu
        self._sizes = key_heads, key_dim, value_heads, value_dim
        heads = np.arange(value_heads)
        self._key_head = heads % key_heads if is_tiled else heads // (value_heads // key_heads)
        width = 2 * key_heads * key_dim + value_heads * value_dim
        self._inputs, self._gates = normal(VOCABULARY, width), 2 * normal(VOCABULARY, 2 * value_heads)
        self._weight, (decay, self._dt_bias) = normal(taps, width), normal(2, value_heads)
        self._decay = -np.exp(decay - 2)
        convolution = code.Convolution(
            width, code.Value(0, width), ops.tensor(self._weight.ravel()), taps, has_silu, code.State(16, 3)
        )
        frame, entry = convolution.state_shape
        delta = code.DeltaRule(
            value_heads * value_dim,
            code.Value(2, width),
            code.Value(1, 2 * value_heads),
            ops.tensor(self._decay),
            ops.tensor(self._dt_bias.copy()),
            key_heads,
            key_dim,
            is_tiled,
            code.State(16 + round_up(frame, 16), 3 + entry),
        )
        self.shape = StateShape(*map(sum, zip(delta.state, delta.state_shape, strict=True)))
        inputs = code.Input(width, 0), code.Input(2 * value_heads, 1)
        self._program = code.Program.of(*inputs, convolution, delta)

    def run(self, group, feeds):
        """Each feed's rows."""
        batch = flatten(feeds, self._ops)
        with group.for_pass(feeds, batch.feed_rows) as recurrence:
            out = self.rows(batch.tokens, recurrence)
        return [out[rows.start : rows.stop] for rows in batch.feed_rows]

    def rows(self, tokens, recurrence):
        inputs = [self._ops.tensor(table[tokens]) for table in (self._inputs, self._gates)]
        return self._ops.run(self._program, code.Call(inputs=inputs, recurrence=recurrence))[0].numpy()

    def require(self, row, tokens, to_the_bit=True):
        np.testing.assert_allclose(row, self.expected(tokens), rtol=2e-4, atol=2e-5)
        if to_the_bit and self._ops.is_batch_invariant:
            assert row.tobytes() == self.alone(tokens).tobytes()

    def alone(self, tokens):
        """The last token's row, from one pass over the text."""
        group, blocks = StateGroup(self._ops, self.shape, 1, 1), [0]
        group.resize(blocks, 1)
        return self.run(group, [Feed(tokens, 0, blocks)])[0][-1]

    def expected(self, tokens):
        """The same in float64, as the paper writes it."""
        key_heads, key_dim, heads, value_dim = self._sizes
        taps, state = len(self._weight), np.zeros((heads, key_dim, value_dim))
        padded = np.pad(self._inputs[tokens].astype(np.float64), ((taps - 1, 0), (0, 0)))
        for at, token in enumerate(tokens):
            x = (padded[at : at + taps] * self._weight).sum(0)
            x = x * _sigmoid(x) if self._has_silu else x
            q, k = x[: 2 * key_heads * key_dim].reshape(2, key_heads, key_dim, 1)[:, self._key_head]
            q, k = (own / np.sqrt((own**2).sum(1, keepdims=True) + 1e-6) for own in (q, k))
            v, (b, a) = x[-heads * value_dim :].reshape(heads, 1, -1), self._gates[token].reshape(2, -1)
            state *= np.exp(self._decay * np.logaddexp(0, a + self._dt_bias))[:, None, None]
            state += _sigmoid(b)[:, None, None] * k * (v - (state * k).sum(1, keepdims=True))
        return (state * q).sum(1).ravel() / np.sqrt(key_dim)


def require_recurrence(ops, seed, sizes=None, passes=5):
    """Random chunks and trees of three sequences, with a log that may be too small for them."""
    draw = random.Random(seed)
    key_heads = draw.randint(1, 3)
    dims = draw.choice([3, 16, 40]), draw.choice([5, 16, 70])
    sizes = sizes or (key_heads, dims[0], key_heads * draw.randint(1, 3), dims[1])
    layer = Layer(ops, seed, *sizes, draw.randint(2, 5), draw.random() < 0.5, draw.random() < 0.7)
    group = StateGroup(ops, layer.shape, 3, draw.choice([1, 6, 80]))
    texts, tables = [[], [], []], [[0], [0], [0]]
    for blocks in tables:
        group.resize(blocks, 1)

    def tokens(count):
        return [draw.randrange(VOCABULARY) for _ in range(count)]

    for _ in range(passes):
        feeds, members = [], draw.sample(range(3), draw.randint(1, 3))
        for own in members:
            parents = [draw.randint(max(-1, node - 4), node - 1) for node in range(draw.choice([0, 3, 11]))]
            draft = Draft(tokens(len(parents)), parents) if parents else NO_DRAFT
            feeds.append(Feed(tokens(draw.choice([1, 1, 2, 7])), len(texts[own]), tables[own], draft))
        for own, feed, rows in zip(members, feeds, layer.run(group, feeds), strict=True):
            text, draft = texts[own], feed.draft
            text += feed.tokens
            paths = [(), *draft.paths]
            for index in draw.sample(range(len(paths)), min(len(paths), 2)):
                whole = [*text, *(draft.tokens[node] for node in paths[index])]
                layer.require(rows[len(feed.tokens) - 1 + index], whole)
            path = [node for node in draw.choice(paths) if node < group.logged(feed.blocks)]
            group.keep_path(feed.blocks, path)
            text += [draft.tokens[node] for node in path]


def require_any_steps(ops, seed, sizes, taps, frames, count):
    """Two sequences go between their frames and all levels at random, as no cache would have them do."""
    draw, layer = random.Random(seed), Layer(ops, seed, *sizes, taps, seed % 2 == 1, True)
    memory = ops.new_states(2 * frames, layer.shape.frame), ops.new_states(1, layer.shape.entry)
    texts = {NOWHERE: []}
    for _ in range(3):
        steps, wanted = [], []
        for sequence in range(2):
            places = [NOWHERE, *range(sequence * frames, (sequence + 1) * frames), *map(level, range(16))]
            texts, after = {place: text for place, text in texts.items() if place >= NOWHERE}, NOWHERE
            for _ in range(count):
                before = (
                    after if draw.random() < 0.3 else draw.choice([own for own in places if own in texts])
                )
                after = draw.choice(places)
                steps.append((sequence, len(steps), -1, before, after))
                wanted.append([*texts[before], draw.randrange(VOCABULARY)])
                texts[after], texts[NOWHERE] = wanted[-1], []
        recurrence = Recurrence(*memory, ops.tensor(np.array(steps, np.int32)))
        for row, text in zip(layer.rows([text[-1] for text in wanted], recurrence), wanted, strict=True):
            layer.require(row, text, to_the_bit=False)


def check_steps_between_any_places(ops):
    """On a GPU, the later ones have more levels and frames than shared memory holds."""
    require_any_steps(ops, 0, (1, 5, 2, 3), taps=3, frames=2, count=40)
    require_any_steps(ops, 1, (5, 130, 5, 2), taps=16, frames=12, count=25)
    require_any_steps(ops, 2, (1, 512, 1, 17), taps=2, frames=1, count=12)
    require_any_steps(ops, 3, (1, 1, 1, 150), taps=6, frames=3, count=12)


def check_a_prompt_through_recurrent_layers(ops):
    """One long pass, against short ones."""
    layer, tokens = (
        Layer(ops, 5, 1, 128, 2, 20, 4, False, True),
        random.Random(5).choices(range(VOCABULARY), k=45),
    )

    def in_chunks(size):
        group, blocks = StateGroup(ops, layer.shape, 1, 1), [0]
        group.resize(blocks, 1)
        feeds = [Feed(tokens[start : start + size], start, blocks) for start in range(0, len(tokens), size)]
        return np.concatenate([layer.run(group, [feed])[0] for feed in feeds])

    whole = in_chunks(len(tokens))
    layer.require(whole[-1], tokens)
    assert not ops.is_batch_invariant or whole.tobytes() == in_chunks(5).tobytes()


def check_recurrent_layers(ops):
    for seed in range(4):
        require_recurrence(ops, seed)
    require_recurrence(ops, 4, sizes=(1, 128, 2, 128), passes=3)


def check_the_top_of_a_whole_vocabulary(ops):
    check_drafting_without_a_wait(ops, [(250_000, 2)])


def check_drafting_without_a_wait(ops, sizes=((1, 1), (37, 8), (5000, 3), (300, 64), (2051, 8))):
    """`Top` with ties and a map of tokens, and `Lookup` of its result and of numbers that are no token."""
    generator = np.random.default_rng(0)
    (table,), values = ops.new_matrices([MatrixShape("float32", 70, 24)]), generator.normal(size=(70, 24))
    ops.pack(table, values := values.astype(np.float32))
    for width, count in sizes:
        x = np.round(generator.normal(size=(3, width)) * 8).astype(np.float32) / 2
        x[0, width // 2 + 1 :] = -np.inf if count < 64 else -9
        tokens = generator.integers(-5, 75, width).astype(np.float32)
        best = np.argsort(-x, axis=1, kind="stable")[:, :count]
        logprobs = np.take_along_axis(x - np.logaddexp.reduce(x, 1, keepdims=True, dtype=float), best, 1)
        for named, expected in ((None, best), (ops.tensor(tokens), tokens[best].astype(int))):
            top = code.Value(1, 2 * count)
            steps = [code.Input(width, 0), code.Top(top.width, code.Value(0, width), named)]
            program = code.Program([*steps, code.Lookup(24, top, table)], top, code.Value(2, 24))
            found, rows = (own.numpy() for own in ops.run(program, code.Call(inputs=[ops.tensor(x)])))
            np.testing.assert_array_equal(found[:, :count], expected)
            np.testing.assert_allclose(found[:, count:], logprobs, atol=1e-4)
            first = expected[:, 0]
            np.testing.assert_array_equal(rows, values[np.where((first >= 0) & (first < 70), first, 0)])
