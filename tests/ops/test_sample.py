import numpy as np
import pytest
from scipy import stats

from benchmarks.cuda.check_sampling import check_entropy
from predictor.ops.loading import load_ops
from predictor.ops.noise import derive, noise_key, uniforms
from tests.ops.operands import NEUTRAL, assert_same_bits, normal, sample


def keyed(row, seed, position=0):
    low, high = noise_key(seed, position)
    return row._replace(key_low=low, key_high=high)


def random_case(vocabulary, count):
    """Rows that are flat, ordinary, peaked or full of ties, under random settings."""
    rng = np.random.default_rng(vocabulary)
    logits = normal(vocabulary, count, vocabulary) * np.resize([0, 0.1, 3, 30, 2], (count, 1))
    logits[4::5] = logits[4::5].round()
    pool = rng.integers(0, vocabulary, 40)
    pool[::4] = logits.argmax(1)[rng.integers(0, count, 10)]
    pool[20:24] = pool[10]
    pool[37:] = np.arange(3) % vocabulary
    choices = {
        "biased_count": [0, min(3, vocabulary)],
        "first_bias": [0, 1],
        "temperature": [0, 1e-6, 0.3, 1, 1, 1000],
        "top_k": [0, 0, 0, 1, 5, 77, 10**6],
        "top_p": [0, 0.3137, 0.7137, 0.9731, 1, 1],
        "min_p": [0, 0, 0, 0.05, 1],
        "repetition_penalty": [1, 1, 0.5, 2],
        "presence_penalty": [0, 0, 1.5],
        "frequency_penalty": [0, 0, -0.25],
        "banned_count": [0, 3],
        "asked_count": [0, 2, 6],
        "late_temperature": [0, 0, 0.8],
    }
    spans = NEUTRAL._replace(
        prompt_count=10,
        output_start=10,
        output_count=12,
        path_start=22,
        path_count=4,
        banned_start=28,
        biased_start=37,
    )
    settings = [
        keyed(spans._replace(**{name: rng.choice(values) for name, values in choices.items()}), row)
        for row in range(count)
    ]
    return logits, settings, pool


@pytest.fixture(scope="module", params=[(1, 10), (7, 60), (260, 120), (5003, 60), (150_000, 10)], ids=str)
def case(request):
    operands = (*random_case(*request.param), min(request.param[0], 7))
    return operands, sample(load_ops(1, "plain"), *operands)


def test_sampling_agrees_with_the_twin(ops, case):
    operands, theirs = case
    ours = sample(ops, *operands)
    np.testing.assert_array_equal(ours[..., 0], theirs[..., 0])
    np.testing.assert_allclose(ours[..., 1], theirs[..., 1], rtol=1e-4, atol=1e-30)
    np.testing.assert_allclose(ours[..., 2], theirs[..., 2], atol=1e-5)


def test_a_row_is_the_same_bits_alone_on_any_threads_and_in_any_summary(ops, kernels):
    logits, settings, pool = random_case(5003, 40)
    whole = sample(ops, logits, settings, pool, 5)
    assert_same_bits(sample(load_ops(3, kernels), logits, settings, pool, 5), whole)
    for row in range(40):
        for top_count in (1, 200):
            alone = sample(ops, logits[[row]], [settings[row]], pool, top_count)
            assert_same_bits(alone[0, :2], whole[row, :2])


@pytest.mark.parametrize("late", [0.5, 3])
def test_a_late_temperature_weighs_only_what_the_filters_kept(ops, twin, late):
    row = NEUTRAL._replace(top_p=0.7, late_temperature=late)
    kept = np.array([0.5, 0.3]) ** (1 / late)
    for each in (ops, twin):
        summary = sample(each, np.log([[0.5, 0.3, 0.2]]), [row], top_count=3)[0]
        np.testing.assert_allclose(summary[1:4, 1], [*kept / kept.sum(), 0], rtol=1e-5)


@pytest.mark.parametrize(("late", "kept"), [(0, 2), (1, 3)])
def test_min_p_follows_top_p_only_with_a_late_temperature(ops, twin, late, kept):
    row = NEUTRAL._replace(top_p=0.95, min_p=0.05, late_temperature=late)
    logits = np.log([[0.62, 0.31, 0.04, 0.015, 0.015]])
    for each in (ops, twin):
        for own in (row, row._replace(top_p=0.98)):  # min-p alone then ends the row
            summary = sample(each, logits, [own], top_count=5)[0]
            assert np.count_nonzero(summary[1:6, 1]) == (kept if own is row else 3)


def test_ties_go_to_the_lowest_id_and_bans_hold(ops, twin):
    logits = np.zeros((1, 300))
    logits[0, [299, 3, 150, 70]] = 1
    row = NEUTRAL._replace(top_k=2, banned_count=1)
    for each in (ops, twin):
        summary = sample(each, logits, [row], [3], 4)[0]
        assert summary[1:, 0].tolist() == [70, 150, 299, 0, 3, 70, 150, 299]
        assert summary[1:, 1].tolist() == [0.5, 0.5, 0, 0, 0, 0.5, 0.5, 0]


@pytest.mark.parametrize("row", [[0, np.nan, 1], [0, np.inf, 1], [-np.inf] * 3, [0, -np.inf, -np.inf]])
def test_a_row_with_nothing_to_draw_says_so(ops, twin, row):
    for each in (ops, twin):
        summary = sample(each, [row, [0, 9, -np.inf]], [NEUTRAL._replace(banned_count=1)] * 2)
        assert summary[:, 0, 0].tolist() == [-1, 1]


@pytest.mark.parametrize("key_of", [lambda i: (i, 0), lambda i: (7, i)], ids=["seeds", "positions"])
def test_draws_follow_the_distribution_and_are_independent(key_of):
    weights = np.array([8, 4, 2, 1, 1, 0.5])
    settings = [keyed(NEUTRAL, *key_of(i)) for i in range(20_000)]
    drawn = sample(load_ops(1), np.tile(np.log(weights), (len(settings), 1)), settings)[:, 0, 0].astype(int)
    pairs = np.bincount(drawn[::2] * 6 + drawn[1::2], minlength=36)
    expected = np.outer(weights, weights).ravel()
    assert stats.chisquare(pairs, expected / expected.sum() * pairs.sum()).pvalue > 1e-3


def test_noise_is_uniform_and_unrelated_between_tokens_streams_and_seeds():
    keys = [noise_key(0, 0), noise_key(0, 1), noise_key(1, 0), noise_key(0, 0, 1), noise_key(derive(0, 0), 0)]
    rows = np.array([uniforms(key, np.arange(150_000)) for key in keys])
    assert 0 < rows.min() < rows.max() < 1
    assert min(stats.kstest(row, "uniform").pvalue for row in rows) > 1e-3
    correlations = np.corrcoef([*rows, np.roll(rows[0], 1), np.roll(rows[0], 256)]) - np.eye(7)
    assert np.abs(correlations).max() < 4.5 / 150_000**0.5


@pytest.mark.parametrize(
    "change",
    [
        {"temperature": -1},
        {"top_p": np.nan},
        {"repetition_penalty": 0},
        {"key_low": 2**32},
        {"prompt_count": 2},
        {"banned_start": -1},
        {"biased_count": 1, "first_bias": 4},
        {"late_temperature": -1},
    ],
    ids=str,
)
def test_bad_settings_raise(change):
    with pytest.raises((ValueError, OSError), match="settings"):
        sample(load_ops(1), [[0, 1]], [NEUTRAL._replace(**change)])


@pytest.mark.parametrize("change", [{"pool": [2]}, {"top_count": 3}, {"top_count": 0}], ids=str)
def test_bad_indices_raise(change):
    with pytest.raises((ValueError, OSError), match="out of range"):
        sample(load_ops(1), [[0, 1]], [NEUTRAL], **change)


def test_entropy(ops, twin):
    check_entropy(ops)
    check_entropy(twin)


@pytest.mark.parametrize("vocabulary", [5, 32, 77, 3001])
def test_a_mask_acts_as_a_ban_of_the_other_tokens(ops, vocabulary):
    rng = np.random.default_rng(vocabulary)
    logits, allowed = rng.standard_normal((1, vocabulary)), rng.random((2, -(-vocabulary // 32) * 32)) < 0.3
    allowed[:, vocabulary - 1] = True
    masks = np.packbits(allowed, axis=1, bitorder="little").view(np.int32)
    banned = np.flatnonzero(~allowed[1, :vocabulary])
    row = NEUTRAL._replace(temperature=0.8, top_p=0.9)
    masked = sample(ops, logits, [row._replace(mask=2)], top_count=4, masks=masks)
    expected = sample(ops, logits, [row._replace(banned_count=len(banned))], [*banned, 0], top_count=4)
    np.testing.assert_array_equal(masked, expected)
