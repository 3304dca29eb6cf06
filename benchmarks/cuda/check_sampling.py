"""The sampling op."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks.cuda.check_products import normal
from predictor.ops.noise import race_times
from predictor.ops.operands import Sampling
from predictor.ops.row_settings import RowSettings


def masks_for(vocabulary):
    """About half of the tokens, and an eighth. Token 1 is in both."""
    words = np.random.default_rng(3).integers(-(2**31), 2**31, (4, -(-vocabulary // 32)), np.int32)
    return np.stack([words[0], words[1] & words[2] & words[3]]) | 2


def summarise(raw, settings, pool, biases, top_count):
    temperature, top_k, top_p, min_p, repetition, presence, frequency, *key = settings[:9]
    prompt, output, path, banned, asked, biased = (
        pool[start : start + count] for start, count in zip(settings[9:21:2], settings[10:21:2], strict=True)
    )
    logits, uses = raw.astype(np.float64), np.bincount(np.r_[output, path], minlength=len(raw))
    first_bias, late_temperature = settings[21:23]
    gains, early = biases[first_bias : first_bias + len(biased)], len(biased) - settings.late_biases
    logits[biased[:early]] = raw[biased[:early]] + gains[:early]
    seen = np.unique(np.r_[prompt, output, path])
    logits[seen] *= np.where(logits[seen] > 0, 1 / repetition, repetition)
    logits = (logits - presence * (uses > 0) - frequency * uses).astype(np.float32).astype(np.float64)
    logits[biased[early:]] = np.float32(logits[biased[early:]] + gains[early:])
    logits[banned] = -np.inf
    if settings.mask:
        ids = np.arange(len(raw))
        logits[masks_for(len(raw))[settings.mask - 1, ids // 32] >> ids % 32 & 1 == 0] = -np.inf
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


def sample(ops, logits, settings, pool, biases, top_count):
    operands = (logits, np.array(settings, np.float64), pool.astype(np.int32), biases.astype(np.float64))
    masks = ops.tensor(masks_for(logits.shape[1]))
    return ops.sample(Sampling(*map(ops.tensor, operands), masks, top_count, settings[0].asked_count)).numpy()


def compared(ops, logits, settings, *others):
    summary = sample(ops, logits, settings, *others)
    expected = np.array([summarise(raw, own, *others) for raw, own in zip(logits, settings, strict=True)])
    assert_array_equal(summary[..., 0], expected[..., 0])
    assert_array_equal(summary[..., 1] > 0, expected[..., 1] > 1e-26)
    assert_allclose(summary, expected, atol=1e-5)
    return summary


def check_sample(ops):
    filters = [(0, 0, 1, 0), (1, 0, 1, 0), (0.5, 5, 1, 0), (0.3, 0, 0.6, 0), (1, 0, 1, 0.1), (2, 200, 0.9, 0)]
    for vocabulary in (7, 1301, 20000):
        logits = np.round(normal(6, len(filters), vocabulary) * 8) / 4  # with ties, and both zeros
        pool = np.random.default_rng(7).integers(0, vocabulary, 700)
        pool[670:673], biases = (5, 0, 3), np.float32([9, 4.25, -3, 2.5])
        spans = (0, 50, 50, 600, 650, 3, 653, 2, 660, 4, 670)
        penalties = ((1, 0, 0), (1.3, 0.2, 0.01))
        settings = [
            RowSettings(*own, *penalties[row % 2], 11 * row, 2**32 - 1, *spans, row % 4, 1, 0.6 * (row > 3))
            for row, own in enumerate(filters)
        ]
        summary = compared(ops, logits, settings, pool, biases, 3)
        assert_array_equal(sample(ops, logits[3:4], settings[3:4], pool, biases, 3)[0], summary[3])
        if vocabulary > 7:
            masked = [
                own._replace(mask=(row + 1) % 3, late_biases=row % 4 // 2) for row, own in enumerate(settings)
            ]
            compared(ops, logits, masked, pool, biases, 3)
    for spoilt in (np.nan, np.inf):
        logits[0, 600] = spoilt
        assert (sample(ops, logits[:1], settings[:1], pool, biases, 3)[..., 0] == -1).all()


def check_entropy(ops):
    logits, pool = 3 * normal(2, 4, 3001), np.arange(3001)
    logits[0, 5] = -np.inf
    filters = [(0, 0, 1, 0), (1, 0, 1, 0), (0.7, 50, 0.9, 0), (1, 0, 0.9, 0.01)]
    settings = [
        RowSettings(*own, 1.3, 0, 0, 1, 2, 0, 900, asked_count=3001, late_temperature=2 * (row == 3))
        for row, own in enumerate(filters)
    ]
    whole = np.array(
        [summarise(raw, own, pool, np.zeros(1), 1)[3:] for raw, own in zip(logits, settings, strict=True)]
    )
    chances = np.stack([whole[..., 1], np.exp(whole[..., 2])], 1)
    lines = np.array([own._replace(asked_count=0, wants_entropy=1) for own in settings], np.float64)
    summary = ops.sample(
        Sampling(*map(ops.tensor, (logits, lines, pool.astype(np.int32), np.zeros(1), masks_for(3001))), 1, 1)
    )
    assert_allclose(summary.numpy()[:, -1, 1:], -(chances * np.log(chances + 1e-300)).sum(-1), atol=1e-4)


def check_the_edge_of_a_wide_nucleus(ops):
    """Every token is asked for, so the very set that each filter keeps is compared."""
    vocabulary = 9000
    noise, base = normal(1, vocabulary), RowSettings(1, 0, 1, 0, 1, 0, 0, 5, 6, asked_count=vocabulary)
    cases = [
        (noise, base._replace(top_p=0.9)),
        (6 * noise, base._replace(top_p=0.999, temperature=2)),
        (6 * noise, base._replace(top_p=0)),
        (6 * noise, base._replace(top_k=8000)),
        (30 * noise, base._replace(top_k=8000, top_p=0.7, min_p=1e-6)),  # fewer than k have a weight
        (noise, base._replace(top_k=3000, top_p=0.5, temperature=1000)),  # all in one bucket
        (0 * noise, base._replace(top_p=0.30001)),  # all tied
        (np.round(noise), base._replace(top_k=4000, top_p=0.95, late_temperature=3)),
        (np.where(noise > 0, noise, -np.inf), base._replace(top_k=4000)),
    ]
    logits, settings = zip(*cases, strict=True)
    compared(ops, np.float32(logits), settings, np.arange(vocabulary), np.zeros(1), 12)
