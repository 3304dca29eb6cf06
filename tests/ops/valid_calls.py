"""Random valid arguments for each CPU op and each kind of program, by name and in order, without `isa` and
`threads`.

Each array is an allocation of its own, so that AddressSanitizer sees any access beside it. The engine's
weights and cache lie in shared mappings, where it sees none.
"""

import math
import os

import numpy as np

from benchmarks.cuda.check_products import fitted
from predictor.ops import program as code
from predictor.ops.formats import FROM_FLOATS, LAYOUTS, NUMBERS
from predictor.ops.native import COMPACT_BYTES, FLOAT_STORAGE, PAGE_TOKENS, SPILL_BYTES
from predictor.ops.operands import EXPERT_RUN, GROUP, NOWHERE, PANEL, LowRank, Matrix, level, round_up
from tests.ops.operands import NEUTRAL

SEEDS = range(int(os.environ.get("FUZZ_SEEDS", 60)))
INTEGER_BLOCK_BYTES = {
    format: 128 * own.bits + 1024 * own.field_bytes // own.block
    for format, own in LAYOUTS.items()
    if own.is_integer
}
FLOAT_FORMATS = [*FLOAT_STORAGE, "compact"]
FORMATS = [*FLOAT_FORMATS, *INTEGER_BLOCK_BYTES]


def floats(random, *shape):
    return np.random.default_rng(random.getrandbits(32)).standard_normal(shape, np.float32)


def any_bytes(random, dtype, *shape):
    content = random.randbytes(math.prod(shape) * np.dtype(dtype).itemsize)
    return np.frombuffer(content, dtype).reshape(shape).copy()


def indices(random, limit, *shape):
    """The last one is common, as it is the one that reaches the end of a tensor."""
    values = [random.choice([limit - 1, random.randrange(limit)]) for _ in range(math.prod(shape))]
    return np.array(values, np.int32).reshape(shape)


def matrix(random, format, outputs, inputs):
    tiling = math.ceil(outputs / PANEL), math.ceil(inputs / GROUP)
    if format in FLOAT_STORAGE:
        return any_bytes(random, FLOAT_STORAGE[format], *tiling, PANEL * GROUP)
    if format in INTEGER_BLOCK_BYTES:
        return any_bytes(random, np.uint8, *tiling, INTEGER_BLOCK_BYTES[format])
    data = any_bytes(random, np.uint8, *tiling, COMPACT_BYTES + SPILL_BYTES)
    for block in range(math.prod(tiling)):
        if random.random() < 0.5:  # marks it as spilled
            data.reshape(-1)[block * COMPACT_BYTES :][:2] = 0xFF
    return data


def weight(random, outputs, inputs, formats=FORMATS):
    names = {format: format.replace("compact", "bfloat16") for format in formats}
    format = random.choice([format for format in formats if fitted(inputs, names[format]) == inputs])
    return Matrix(matrix(random, format, outputs, inputs), names[format], outputs, inputs)


def adapter(random, outputs, inputs, experts=1):
    rank = random.randint(1, 40) if experts == 1 else EXPERT_RUN
    return LowRank(
        *(
            weight(random, experts * rows, columns, FLOAT_FORMATS)
            for rows, columns in ((rank, inputs), (outputs, rank))
        )
    )


def sometimes(random, value):
    return value if random.random() < 0.3 else None


def rms_norm(random, length):
    return code.RmsNorm(floats(random, length), 1e-6)


class Recorder:
    """The arguments of the op that runs a program."""

    def __init__(self, random):
        self.random, self.instructions, self.inputs, self.indices, self.after = random, [], [], [], []
        self.lists = 0

    def add(self, instruction):
        self.instructions.append(instruction)
        return code.Value(len(self.instructions) - 1, instruction.width)

    def input(self, rows, size):
        self.inputs.append(floats(self.random, rows, size))
        return self.add(code.Input(size, len(self.inputs) - 1))

    def list(self, limit, count):
        self.indices += [count, *indices(self.random, limit, count).tolist()]
        self.lists += 1
        return self.lists - 1

    def linear(self, x, outputs, is_swiglu=False, add=None, is_normed=True):
        random, rows = self.random, outputs * (1 + is_swiglu)
        norm = random.choice([None, rms_norm(random, x.width)]) if is_normed else None
        beside = sometimes(random, adapter(random, rows, x.width))
        gate = random.choice([code.SILU, code.GELU]) if is_swiglu else None
        bias = None if is_swiglu else sometimes(random, floats(random, outputs))
        return self.add(code.Linear(outputs, x, weight(random, rows, x.width), norm, beside, gate, add, bias))

    def arguments(self, tapped=None):
        last = code.Value(len(self.instructions) - 1, self.instructions[-1].width)
        words, weights = code.Program(self.instructions, last, tapped).code
        return {"code": words, "operands": [*self.inputs, *weights, *self.after], "indices": self.indices}


def width(random):
    return random.choice([random.randint(1, 70), 128, 256])


def pack(random):
    format, rows, first_row = random.choice(FORMATS), random.randint(1, 40), random.choice([0, PANEL])
    inputs = fitted(width(random), format.replace("compact", "bfloat16"))
    name = format.replace("compact", "bfloat16")
    weights, size = LAYOUTS[name].block, LAYOUTS[name].block_bytes
    if name not in FROM_FLOATS or (size and random.random() < 0.5):
        inputs = round_up(inputs, weights)
        source = any_bytes(random, np.uint8, rows, inputs // weights * size)
    else:
        source = any_bytes(random, random.choice([*FLOAT_STORAGE.values()]), rows, inputs)
    packed = matrix(random, format, first_row + rows, inputs)
    return {
        "packed": packed,
        "source": source,
        "format": NUMBERS[name],
        "inputs": inputs,
        "first_row": first_row,
    }


def embed(random):
    own, outputs, inputs = Recorder(random), random.randint(1, 70), width(random)
    own.add(code.Embed(inputs, weight(random, outputs, inputs), own.list(outputs, random.randint(1, 3))))
    return own.arguments()


def linear(random):
    rows, outputs, inputs = random.choice([random.randint(1, 13), 50]), random.randint(1, 40), width(random)
    own, is_swiglu = Recorder(random), random.random() < 0.3
    x = own.input(rows, inputs)
    own.linear(
        x, outputs, is_swiglu, None if is_swiglu or random.random() < 0.5 else own.input(rows, outputs)
    )
    return own.arguments()


def small_instructions(random):
    own, rows, size, runs = Recorder(random), *(random.randint(1, most) for most in (4, 40, 3))
    count = random.randint(0, 3)
    x, y = (own.add(code.Take(size, own.input(rows, size), own.list(rows, count))) for _ in range(2))
    mixed = own.add(code.Elementwise(size, random.randrange(2), x, y))
    joined = own.add(code.Join(runs * size, [x, y, mixed][:runs]))
    bias = sometimes(random, floats(random, joined.width))
    normed = own.add(code.Norm(joined.width, joined, rms_norm(random, joined.width), size, bias))
    changed = own.add(code.Elementwise(joined.width, random.randint(code.SILU, code.TANH), normed))
    permuted = own.add(code.Permute(joined.width, changed, floats(random, joined.width) * 20))
    own.add(
        code.Elementwise(joined.width, random.randrange(2), permuted, vector=floats(random, joined.width))
    )
    return own.arguments(mixed)


def experts(random):
    own, rows, count = Recorder(random), random.randint(1, 14), random.randint(2, 4)
    size, inner = width(random), random.randint(1, 40)
    x, logits = own.input(rows, size), own.input(rows, count)
    shapes = [(round_up(2 * inner, EXPERT_RUN), size), (round_up(size, EXPERT_RUN), inner)]
    matrices = [weight(random, count * outputs, inputs) for outputs, inputs in shapes]
    adapters = [sometimes(random, adapter(random, *shape, count)) for shape in shapes]
    routing = random.randint(1, count), random.random() < 0.5, sometimes(random, floats(random, count))
    own.add(code.Experts(size, x, logits, *routing, inner, *matrices, *adapters, add=sometimes(random, x)))
    return own.arguments()


def cache(random, kv_heads, head_dim):
    shape = random.randint(1, 3), 2, kv_heads, random.randint(1, 2), 2 * PAGE_TOKENS, round_up(head_dim, 16)
    return floats(random, *shape).astype(random.choice([np.float16, np.float32]))


def attention_operands(random, row_count, kv_heads, head_dim):
    storage = cache(random, kv_heads, head_dim)
    tables = indices(random, len(storage), 2, random.choice([1, 3, 10]))
    slots = tables.shape[1] * storage.shape[3] * PAGE_TOKENS
    extras, rows = indices(random, slots, random.randint(1, 9)), []
    for slot, prefix in indices(random, slots, row_count, 2) + np.array([0, 1]):
        start = random.randrange(len(extras))
        count = random.randint(0, len(extras) - start)
        prefix = random.choice([0, prefix, prefix]) if count else prefix
        rows.append([random.random() < 0.8, random.randrange(-(2**31), 2**31), slot, prefix, start, count])
    return [np.array(rows, np.int32), extras, storage, tables]


def heads_and_sizes(random):
    kv_heads = random.randint(1, 2)
    return kv_heads * random.randint(1, 3), kv_heads, random.choice([2, 6, 16, 24, 66])


def window(random):
    return random.choice([0, 0, 1, 20, 140, 2**31 - 1])


def attend(own, qkv, heads, head_dim, layer):
    random = own.random
    norms = (sometimes(random, rms_norm(random, head_dim)) for _ in range(2))
    operands = (qkv, floats(random, head_dim // 2), heads, code.Group(0), layer, *norms, window(random))
    rest = (
        random.choice([0.0, 0.3]),
        random.choice([0.0, 5.0]),
        1.1,
        sometimes(random, floats(random, head_dim // 2)),
    )
    return own.add(code.Attention(heads * head_dim, *operands, *rest))


def attention(random):
    own, rows, (heads, kv_heads, head_dim) = Recorder(random), random.randint(1, 5), heads_and_sizes(random)
    own.after = attention_operands(random, rows, kv_heads, head_dim)
    attend(own, own.input(rows, (heads + 2 * kv_heads) * head_dim), heads, head_dim, random.randrange(2))
    return own.arguments()


def layers(random):
    rows, size, inner = random.randint(1, 3), random.randint(1, 40), random.randint(1, 40)
    own, (heads, kv_heads, head_dim) = Recorder(random), heads_and_sizes(random)
    own.after, x = attention_operands(random, rows, kv_heads, head_dim), own.input(rows, size)
    for layer in range(random.randrange(2), 2):
        mixed = attend(own, own.linear(x, (heads + 2 * kv_heads) * head_dim), heads, head_dim, layer)
        x = own.linear(mixed, size, add=x, is_normed=False)
        x = own.linear(own.linear(x, inner, is_swiglu=True), size, add=x, is_normed=False)
    return own.arguments()


def recurrent(random):
    own, rows, heads = Recorder(random), random.randint(1, 4), random.randint(1, 2)
    key_dim, value_dim, taps = random.choice([1, 5, 16]), random.choice([3, 16, 70]), random.randint(2, 4)
    values, size = 2 * heads * value_dim, 2 * heads * (key_dim + value_dim)
    x, gates = own.input(rows, size), own.input(rows, 4 * heads)
    first = code.Convolution(
        size, x, floats(random, taps * size), taps, random.random() < 0.5, code.State(0, 0)
    )
    state = code.State(round_up(first.state_shape.frame, 16), size)
    vectors = floats(random, 2 * heads), floats(random, 2 * heads)
    second = code.DeltaRule(
        values, own.add(first), gates, *vectors, heads, key_dim, random.random() < 0.5, state
    )
    own.add(second)
    steps = [[0, -1, 2, random.choice([NOWHERE, 1]), level(1)]]
    for row in range(rows):
        places = random.choice([NOWHERE, 0, 1, level(1)]), random.choice([NOWHERE, 1, level(0), level(1)])
        steps.append([0, row, random.randint(-1, 1), *places])
    frame, entry = map(sum, zip(state, second.state_shape, strict=True))
    own.inputs += [floats(random, 2, frame), floats(random, 3, entry), np.array(steps, np.int32)]
    return own.arguments()


def top_and_lookup(random):
    own, size, inputs = Recorder(random), random.randint(1, 70), width(random)
    x, tokens = own.input(random.randint(1, 3), size), sometimes(random, floats(random, size) * 40)
    top = own.add(code.Top(2 * random.randint(1, min(size, 64)), x, tokens))
    own.add(code.Lookup(inputs, top, weight(random, random.randint(1, 70), inputs)))
    return own.arguments(top)


def move_slots(random):
    storage = cache(random, *heads_and_sizes(random)[1:])
    slots = len(storage) * storage.shape[3] * PAGE_TOKENS
    return {"cache": storage, "moves": indices(random, slots, random.randint(1, 4), 2)}


def row_settings(random, pool_size):
    spans = {}
    for name in ("prompt", "output", "path", "banned", "asked", "biased"):
        start = random.randint(0, pool_size)
        spans |= {f"{name}_start": start, f"{name}_count": random.choice([0, pool_size - start])}
    extremes = [0, 1e-300, 0.7, 1, 1e300]
    return NEUTRAL._replace(
        temperature=random.choice(extremes),
        late_temperature=random.choice(extremes),
        top_k=random.choice([0, 0, 1, 40, 1e300]),
        top_p=random.choice([0, 0.9, 1 - 1e-9, 1]),
        min_p=random.choice([0, 0, 0.1, 1]),
        repetition_penalty=random.choice(extremes[1:]),
        presence_penalty=random.choice([0, -1e300, 2]),
        frequency_penalty=random.choice([0, -2, 1e300]),
        key_low=random.getrandbits(32),
        key_high=2**32 - 1,
        wants_entropy=random.random() < 0.5 and spans["asked_count"] < pool_size,
        late_biases=random.randint(0, spans["biased_count"]),
        mask=random.randint(0, 2),
        first_bias=pool_size - spans["biased_count"],
        **spans,
    )


def sample(random):
    rows, vocabulary, pool_size = random.randint(1, 3), random.randint(1, 300), random.randint(1, 9)
    return {
        "logits": floats(random, rows, vocabulary) * random.choice([0, 1, 1, 1e30]),
        "settings": np.array([row_settings(random, pool_size) for _ in range(rows)], np.float64),
        "tokens": indices(random, vocabulary, pool_size),
        "biases": floats(random, pool_size).astype(np.float64) * random.choice([1, 1e29]),
        "masks": any_bytes(random, np.int32, 2, -(-vocabulary // 32)),
        "top_count": random.choice([1, random.randint(1, vocabulary), vocabulary]),
        "asked_width": pool_size,
    }


def read_memory(random):
    return {"buffer": any_bytes(random, np.int32, random.randint(1, 9), 64)}


PROGRAMS = (embed, linear, small_instructions, experts, attention, layers, recurrent, top_and_lookup)
CALLS = {call.__name__: call for call in (pack, *PROGRAMS, move_slots, sample, read_memory)}


def op_of(name):
    return "run" if CALLS[name] in PROGRAMS else name
