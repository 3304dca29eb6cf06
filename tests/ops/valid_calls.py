"""Random valid arguments for each CPU op, by name and in order, without `isa` and `threads`.

Each array is an allocation of its own, so that AddressSanitizer sees any access beside it. The engine's
weights and cache lie in shared mappings, where it sees none.
"""

import math
import os

import numpy as np

from predictor.ops.interface import GGUF_BLOCKS, GROUP, PANEL, round_up
from predictor.ops.native import COMPACT_BYTES, FLOAT_STORAGE, PAGE_TOKENS, SPILL_BYTES
from tests.ops.operands import NEUTRAL, fitted

SEEDS = range(int(os.environ.get("FUZZ_SEEDS", 60)))
INTEGER_BLOCK_BYTES = {"int8": 1088, "int6": 832, "int4": 576, "int1": 144}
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


def any_matrix(random, outputs, inputs):
    format = random.choice([format for format in FORMATS if fitted(inputs, format) == inputs])
    return matrix(random, format, outputs, inputs)


def adapter(random, outputs, inputs):
    rank = random.randint(1, 40)
    shapes = (rank, inputs), (outputs, rank)
    return [matrix(random, random.choice(FLOAT_FORMATS), *shape) for shape in shapes]


def width(random):
    return random.choice([random.randint(1, 70), 128])


def pack(random):
    format, rows, first_row = random.choice(FORMATS), random.randint(1, 40), random.choice([0, PANEL])
    inputs = fitted(width(random), format)
    if format in GGUF_BLOCKS and random.random() < 0.5:
        weights, size = GGUF_BLOCKS[format]
        inputs = round_up(inputs, weights)
        source = any_bytes(random, np.uint8, rows, inputs // weights * size)
    else:
        source = any_bytes(random, random.choice([*FLOAT_STORAGE.values()]), rows, inputs)
    packed = matrix(random, format, first_row + rows, inputs)
    return {"packed": packed, "source": source, "inputs": inputs, "first_row": first_row}


def embed(random):
    outputs, inputs = random.randint(1, 70), width(random)
    tokens, packed = indices(random, outputs, random.randint(1, 3)), any_matrix(random, outputs, inputs)
    return {"tokens": tokens, "packed": packed, "outputs": outputs, "inputs": inputs}


def linear(random):
    rows, outputs, inputs = random.choice([random.randint(1, 13), 50]), random.randint(1, 40), width(random)
    gated = random.random() < 0.3
    matrix_rows = outputs * (1 + gated)
    down, up = adapter(random, matrix_rows, inputs) if random.random() < 0.3 else (None, None)
    return {
        "x": floats(random, rows, inputs),
        "packed": any_matrix(random, matrix_rows, inputs),
        "norm": random.choice([None, floats(random, inputs)]),
        "residual": None if gated else random.choice([None, floats(random, rows, outputs)]),
        "adapter_down": down,
        "adapter_up": up,
        "outputs": outputs,
        "epsilon": 1e-6,
        "gated": gated,
    }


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
        rows.append([random.random() < 0.8, random.randrange(2**31), slot, prefix, start, count])
    plan = {"rows": np.array(rows, np.int32), "tables": tables, "extras": extras}
    return {"frequencies": floats(random, head_dim // 2), **plan, "cache": storage}


def heads_and_sizes(random):
    kv_heads = random.randint(1, 2)
    return kv_heads * random.randint(1, 3), kv_heads, random.choice([2, 6, 16, 24, 66])


def window(random):
    return random.choice([0, 0, 1, 20, 140, 2**31 - 1])


def attention(random):
    rows, (heads, kv_heads, head_dim) = random.randint(1, 5), heads_and_sizes(random)
    return {
        "qkv": floats(random, rows, (heads + 2 * kv_heads) * head_dim),
        **attention_operands(random, rows, kv_heads, head_dim),
        "layer": random.randrange(2),
        "heads": heads,
        "window": window(random),
    }


def layers(random):
    rows, size, inner = random.randint(1, 3), random.randint(1, 40), random.randint(1, 40)
    heads, kv_heads, head_dim = heads_and_sizes(random)
    qkv_size = (heads + 2 * kv_heads) * head_dim
    shapes = [(qkv_size, size), (size, heads * head_dim), (2 * inner, size), (size, inner)]
    parts = [random.getrandbits(7) & random.getrandbits(7) for _ in range(random.randint(1, 2))]
    weights = []
    for bits in parts:
        qkv, out, gate_up, down = (any_matrix(random, *shape) for shape in shapes)
        weights += [floats(random, size), qkv, out, floats(random, size), gate_up, down]
        for bit, length in enumerate([qkv_size, head_dim, head_dim]):
            weights += [floats(random, length)] if bits >> bit & 1 else []
        for bit, shape in enumerate(shapes, 3):
            weights += adapter(random, *shape) if bits >> bit & 1 else []
    return {
        "hidden": floats(random, rows, size),
        "weights": weights,
        **attention_operands(random, rows, kv_heads, head_dim),
        "first_layer": 2 - len(parts),
        "heads": heads,
        "intermediate_size": inner,
        "epsilon": 1e-6,
        "parts": parts,
        "windows": [window(random) for _ in parts],
    }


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
        "top_count": random.choice([1, random.randint(1, vocabulary), vocabulary]),
        "asked_width": pool_size,
    }


def read_memory(random):
    return {"buffer": any_bytes(random, np.int32, random.randint(1, 9), 64)}


def head_blocks(random):
    rows, depths, size, inner, block, vocabulary = (random.randint(1, most) for most in (3, 3, 40, 40, 3, 70))
    inputs = (depths + 1) * size
    weights = [any_matrix(random, vocabulary, size), floats(random, inputs), floats(random, inputs)]
    weights += [any_matrix(random, inner, inputs), any_matrix(random, block * inner, inner)]
    weights += [floats(random, block, inner)]
    for _ in range(random.randint(0, 2)):
        weights += [any_matrix(random, 2 * inner, inner), any_matrix(random, inner, inner)]
    return {
        "hidden": floats(random, rows, depths, size),
        "weights": weights,
        "tokens": indices(random, vocabulary, rows).tolist(),
        "vocab_size": vocabulary,
        "epsilon": 1e-6,
    }


def head_guesses(random):
    rows, size, listed = random.randint(1, 4), width(random), random.randint(1, 70)
    places = np.stack([indices(random, rows, 3), indices(random, listed + 1, 3)], axis=1)
    output = any_matrix(random, listed + 1, size)
    return {
        "blocks": floats(random, rows, size),
        "token_bias": floats(random, listed + 1, size),
        "output": random.choice([output, np.zeros_like(output)]),  # random bytes nearly always hold a NaN
        "vocabulary": indices(random, 1000, listed),
        "places": places.ravel().tolist(),
        "top_count": random.choice([1, 6, listed + 2]),
    }


OPS = {
    op.__name__: op
    for op in (
        pack,
        embed,
        linear,
        attention,
        layers,
        move_slots,
        sample,
        read_memory,
        head_blocks,
        head_guesses,
    )
}
