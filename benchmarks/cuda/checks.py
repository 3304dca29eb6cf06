"""Each CUDA kernel against a reference in numpy, and bit-equality across row counts.

The same checks run on a GPU and under the tests' emulation.
"""

import ctypes
import runpy
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from probe import BLOCK_BYTES, EPSILON, DeviceArray, indices

ROOT = Path(__file__).resolve().parents[2]
# By path, as the package needs more than numpy.
race_times = runpy.run_path(str(ROOT / "predictor/ops/noise.py"))["race_times"]


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def rounded(x, format):
    """As activations are rounded for weights of this format, and as float weights are."""
    if format == "bfloat16":
        bits = x.view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)
    if format.startswith("float"):
        return x.astype(format).astype(np.float32)
    groups = np.pad(x, ((0, 0), (0, -x.shape[1] % 32))).reshape(len(x), -1, 32)
    largest = np.abs(groups).max(-1, keepdims=True)
    levels = np.rint(groups * (np.float32(127) / largest))
    return (levels * (largest / 127)).reshape(len(x), -1)[:, : x.shape[1]]


def fitted(inputs, format):
    return inputs + -inputs % 128 if format == "int1" else inputs


def rms_norm(x, weight):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + np.float32(EPSILON)) * weight


def check_pack_and_embed(probe):
    for format in BLOCK_BYTES:
        weights = normal(0, 45, fitted(1100, format))
        stored = probe.embed(range(45), probe.pack(weights, format))
        if format == "int1":
            scales = np.abs(weights).reshape(45, -1, 128).mean(-1).repeat(128, -1)
            assert_allclose(stored, np.sign(weights) * scales, rtol=1e-3)
        elif format.startswith("int"):
            # Even rounding of a normal group leaves an error of about 1.3 / 2^bits.
            assert np.std(stored - weights) < 1.5 / 2 ** int(format[3:]), format
        else:
            assert_array_equal(stored, rounded(weights, format), format)


def check_gguf_blocks(probe):
    rng = np.random.default_rng(11)
    for format, size, decode in (
        ("int8", 32, lambda codes: codes.view(np.int8)),
        ("int4", 16, lambda codes: np.concatenate([codes & 15, codes >> 4], -1) - 8.0),
        ("int1", 16, lambda codes: np.unpackbits(codes, -1, bitorder="little") * 2.0 - 1),
    ):
        scales, codes = normal(12, 37, 3, 1).astype(np.float16), rng.integers(0, 256, (37, 3, size), np.uint8)
        matrix = probe.pack(np.concatenate([scales.view(np.uint8), codes], -1).reshape(37, -1), format)
        weights, x = (decode(codes) * scales.astype(float)).reshape(37, -1), normal(13, 2, matrix.inputs)
        assert_array_equal(probe.embed(range(37), matrix), weights, format)
        assert_allclose(probe.linear(x, matrix), rounded(x, format) @ weights.T, atol=2e-3, err_msg=format)


def check_adapter_and_bias(probe):
    x, norm, bias = normal(14, 11, 75), 1 + normal(15, 75) / 8, normal(16, 64)
    down, up = normal(17, 5, 75) / 8, normal(18, 64, 5)
    matrix = probe.pack(normal(19, 64, 75) / 8, "int4")
    adapter = probe.pack(down, "float32"), probe.pack(up, "float32")
    expected = probe.linear(x, matrix, norm) + rms_norm(x, norm) @ down.T @ up.T
    whole = probe.linear(x, matrix, norm, adapter=adapter, bias=bias)
    assert_allclose(whole, expected + bias, atol=2e-5)
    assert_array_equal(probe.linear(x[9:10], matrix, norm, adapter=adapter, bias=bias), whole[9:10])
    gate, lifted = (part.reshape(11, -1) for part in np.split(expected.reshape(11, 2, 32), 2, -1))
    gated = probe.linear(x, matrix, norm, gated=True, adapter=adapter)
    assert_allclose(gated, gate / (1 + np.exp(-gate)) * lifted, atol=2e-4)


def check_linear(probe):
    for format in BLOCK_BYTES:
        for outputs, inputs, rows in ((37, fitted(75, format), 70), (32, fitted(1100, format), 18)):
            matrix = probe.pack(normal(1, outputs, inputs) / np.float32(inputs**0.5), format)
            weights = probe.embed(range(outputs), matrix).astype(np.float64)
            x, residual = normal(2, rows, inputs), normal(3, rows, outputs)
            whole = probe.linear(x, matrix, residual=residual)
            assert_allclose(whole, rounded(x, format) @ weights.T + residual, atol=5e-5, err_msg=format)
            for part in (slice(5, 6), slice(3, 11), slice(2, 15)):
                assert_array_equal(
                    probe.linear(x[part], matrix, residual=residual[part]), whole[part], format
                )
        x, norm = 3 * x[:3], 1 + normal(4, inputs) / 8
        gate, up = np.split(rounded(rms_norm(x, norm), format) @ weights.T, 2, -1)
        gated = probe.linear(x, matrix, norm, gated=True)
        # A last-bit difference in the norm may round an activation the other way.
        assert_allclose(gated, gate / (1 + np.exp(-gate)) * up, atol=5e-3, err_msg=format)
        x[1, 40] = np.nan
        assert np.isnan(probe.linear(x, matrix)).mean(-1).tolist() == [0, 1, 0], format


def attend(qkv, frequencies, rows, extras, stored, heads, dtype, norms=(None, None), window=0):
    """`stored` maps (sequence, slot) to keys and values, and gains these rows."""
    angles = np.array([row[1] for row in rows], np.float32)[:, None, None] * frequencies
    kv_heads, qkv = (qkv.shape[1] - heads) // 2, qkv.copy()
    for part, norm in zip((slice(heads), slice(heads, -kv_heads)), norms, strict=True):
        if norm is not None:
            qkv[:, part] = rms_norm(qkv[:, part], norm)
    low, high = np.split(qkv, 2, -1)
    cos, sin = np.cos(angles), np.sin(angles)
    rotated = np.concatenate([low * cos - high * sin, high * cos + low * sin], -1)
    for index, row in enumerate(rows):
        pair = np.stack([rotated[index, heads:-kv_heads], qkv[index, -kv_heads:]])
        stored[row[0], row[2]] = pair.astype(dtype).astype(np.float64).repeat(heads // kv_heads, 1)
    out = []
    for queries, (sequence, _, _, prefix, start, count) in zip(rotated[:, :heads], rows, strict=True):
        seen = [*range(prefix), *extras[start : start + count]][-window:]
        keys, values = np.stack([stored[sequence, slot] for slot in seen], 1)
        weights = np.exp(np.einsum("hd,shd->hs", queries, keys) / qkv.shape[2] ** 0.5)
        out.append(np.einsum("hs,shd->hd", weights / weights.sum(-1, keepdims=True), values))
    return np.array(out)


def check_attention(probe):
    for dtype, heads, kv_heads, head_dim in (("float16", 4, 2, 40), ("float32", 1, 1, 144)):
        _check_attention(probe, dtype, heads, kv_heads, head_dim)


def check_windows_and_head_norms(probe):
    """The last row's window starts in its last chunk, at a chunk's edge, or just before one."""
    cache, tables, stored = probe.new_cache("float32", 17, 1, 1, 16, 8), indices([range(17)]), {}
    qkv, frequencies, extras = normal(20, 8, 4, 8), np.float32([1, 0.1, 0.01, 0]), [*range(8)] * 33
    rows = [(0, slot, slot, 1, 0, 37 * slot) for slot in range(8)]
    norms = tuple(1 + normal(21, 2, 8) / 4)
    for window in (1, 5, 132, 133, 1000):
        out = probe.attention(qkv, frequencies, rows, tables, extras, cache, 0, 2, norms, window)
        expected = attend(qkv, frequencies, rows, extras, stored, 2, "float32", norms, window)
        assert_allclose(out, expected, atol=2e-5, equal_nan=False)
        alone = probe.attention(qkv[4:5], frequencies, rows[4:5], tables, extras, cache, 0, 2, norms, window)
        assert_array_equal(alone, out[4:5])


def check_attention_in_turns(probe):
    """One long row makes every row's partial results too large for all to be held at once."""
    cache, tables = probe.new_cache("float32", 32, 1, 1, 16, 512), indices([range(32)])
    qkv, frequencies, extras = normal(10, 500, 3, 512), np.zeros(256, np.float32), [0, 1] * 1050
    rows = [(0, 0, slot, 2, 0, 0) for slot in range(499)] + [(0, 0, 499, 3, 0, len(extras))]
    out = probe.attention(qkv, frequencies, rows, tables, extras, cache, 0, 1)
    assert_allclose(out, attend(qkv, frequencies, rows, extras, {}, 1, "float32"), atol=2e-5)


def _check_attention(probe, dtype, heads, kv_heads, head_dim):
    cache, stored = probe.new_cache(dtype, 7, 2, kv_heads, 32, head_dim), {}
    tables = indices([[4, 0, 6, 2, 5], [3, 1, 0, 0, 0]])
    frequencies = (1e4 ** -np.linspace(0, 1, head_dim // 2)).astype(np.float32)
    qkv = normal(5, 140, heads + 2 * kv_heads, head_dim)

    def run(qkv, rows, extras=(0,)):
        out = probe.attention(qkv, frequencies, rows, tables, extras, cache, 1, heads)
        expected = attend(qkv, frequencies, rows, extras, stored, heads, dtype)
        assert_allclose(out, expected, atol=2e-3 if dtype == "float16" else 2e-5, equal_nan=False)
        return out

    def chain(sequence, slots):
        return [(sequence, slot, slot, slot + 1, 0, 0) for slot in slots]

    run(qkv[:129], chain(0, range(126)) + chain(1, range(3)))
    # A tree across the edge of a chunk: nodes 126 and 127 are siblings, and 127, 129, 130 is a path.
    extras = [127, 126, 128, 127, 129, 127, 129, 130]
    nodes = [(126, 126, 127, 0, 0), (126, 127, 126, 0, 1), (127, 128, 126, 1, 2)]
    nodes += [(127, 129, 126, 3, 2), (128, 130, 126, 5, 3)]
    tree = run(qkv[130:136], [(0, *node) for node in nodes] + chain(1, [3]), extras)

    path = list(zip((127, 129, 130), range(126, 129), strict=True))
    moves = [[tables[0, slot // 32] * 32 + slot % 32 for slot in move] for move in path]
    probe.call("move_slots", cache, indices(moves), len(moves))
    for source, target in path:
        stored[0, target] = stored[0, source]
    after_move = run(qkv[136:137], chain(0, [129]))
    for node, slot in zip((1, 3, 4), range(126, 129), strict=True):
        assert_array_equal(run(qkv[130 + node][None], chain(0, [slot]))[0], tree[node])
    assert_array_equal(run(qkv[136:137], chain(0, [129])), after_move)


def summarise(raw, settings, pool, biases, top_count):
    temperature, top_k, top_p, min_p, repetition, presence, frequency, *key = settings[:9]
    prompt, output, path, banned, asked, biased = (
        pool[start : start + count] for start, count in zip(settings[9:21:2], settings[10:21:2], strict=True)
    )
    logits, uses = raw.astype(np.float64), np.bincount([*output, *path], minlength=len(raw))
    first_bias, late_temperature = settings[21:]
    logits[biased] = raw[biased] + biases[first_bias : first_bias + len(biased)]
    seen = np.unique([*prompt, *output, *path])
    logits[seen] *= np.where(logits[seen] > 0, 1 / repetition, repetition)
    logits = (logits - presence * (uses > 0) - frequency * uses).astype(np.float32).astype(np.float64)
    logits[banned] = -np.inf
    order = np.argsort(-logits, kind="stable")
    weights = (np.arange(len(raw)) == order[0]).astype(float)
    if temperature:
        weights = np.exp((logits - logits.max()) / temperature)
        weights[weights < (0 if late_temperature else min_p)] = 0
        weights[order[top_k or len(raw) :]] = 0
        weights[order[np.searchsorted(np.cumsum(weights[order]), top_p * weights.sum()) + 1 :]] = 0
        if late_temperature:
            weights = np.exp((logits - logits.max()) / late_temperature) * (weights > 0) * (weights >= min_p)
    drawn = np.argmax(weights / race_times(key, range(len(raw))))
    tokens = [drawn, *order[:top_count], *np.argsort(-raw, kind="stable")[:top_count], *asked]
    logprobs = raw - np.log(np.exp(raw.astype(np.float64)).sum())
    return np.stack([tokens, weights[tokens] / weights.sum(), logprobs[tokens]], -1)


def check_sample(probe):
    filters = [(0, 0, 1, 0), (1, 0, 1, 0), (0.5, 5, 1, 0), (0.3, 0, 0.6, 0), (1, 0, 1, 0.1), (2, 200, 0.9, 0)]
    for vocabulary in (7, 1301):
        logits = np.round(normal(6, len(filters), vocabulary) * 8) / 4  # with ties, and both zeros
        pool = np.random.default_rng(7).integers(0, vocabulary, 700)
        pool[670:673], biases = (5, 0, 3), np.float32([9, 4.25, -3, 2.5])
        spans = (0, 50, 50, 600, 650, 3, 653, 2, 660, 4, 670)
        settings = [
            (
                *own,
                *((1.3, 0.2, 0.01) if row % 2 else (1, 0, 0)),
                11 * row,
                2**32 - 1,
                *spans,
                row % 4,
                1,
                0.6 * (row > 3),
            )
            for row, own in enumerate(filters)
        ]
        summary = probe.sample(logits, settings, pool, biases, 3, 4)
        expected = [summarise(raw, own, pool, biases, 3) for raw, own in zip(logits, settings, strict=True)]
        assert_array_equal(summary[..., 0], np.array(expected)[..., 0])
        assert_allclose(summary, expected, atol=1e-5)
        assert_array_equal(probe.sample(logits[3:4], settings[3:4], pool, biases, 3, 4)[0], summary[3])
    logits[0, 600] = np.nan
    assert (probe.sample(logits[:1], settings[:1], pool, biases, 3, 4)[..., 0] == -1).all()


def check_rows_and_staging(probe):
    words = normal(8, 21, 64).view(np.uint32)
    total = np.zeros(1, np.uint32)
    probe.call("read_memory", probe.upload(words), ctypes.c_size_t(words.size), total)
    assert total[0] == np.bitwise_xor.reduce(words, None)
    # Calls are queued with no wait between them, and the host's indices change under them.
    probe.call("use_tight_scratch", False)
    x = normal(9, 5, 300)
    source, outs, wanted = probe.upload(x), [DeviceArray(probe, (2, 300)) for _ in range(4)], indices([0, 1])
    for out in outs:
        probe.call("take_rows", source, wanted, 2, 300, out)
        wanted += 1
    for first, out in enumerate(outs):
        assert_array_equal(out.numpy(), x[first : first + 2])


CHECKS = {
    name.removeprefix("check_"): value for name, value in globals().items() if name.startswith("check_")
}


def run_checks(probe, names=CHECKS):
    for name in names:
        probe.call("use_tight_scratch", True)
        CHECKS[name](probe)
        print(f"ok  {name}", flush=True)
