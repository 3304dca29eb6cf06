"""Speculation under `exact`, and everything that only schedules work, must change no bit of an answer."""

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from predictor.ops.loading import load_ops
from predictor.ops.plain import PlainOps
from tests.internals import block_bytes, is_idle, poison_cache, record_passes
from tests.ops.avx2_twin import Avx2Interpreter
from tests.scripted import PROMPTS, Oracle, TreeOracle, answers, load

MODES = {"greedy": {"temperature": 0}, "seeded": {"seed": 5, "top_p": 0.95}}
STORAGES = [{"dtype": name} for name in ("float32", "bfloat16", "float16")] + [
    {"quant_type": f"weight_only_int{bits}"} for bits in (8, 4)
]


@pytest.mark.parametrize("storage", STORAGES, ids=str)
@pytest.mark.parametrize("mode", MODES)
def test_exact_equals_plain(tiny_model, storage, mode):
    shared = storage | MODES[mode]
    plain = load(tiny_model, **shared).generate(PROMPTS)
    for kind, length, right, options in [
        (Oracle, 1, 1, {"prefill_chunk_size": 1, "batch_size": 2}),
        (Oracle, 20, 20, {"num_threads": 2, "block_size": 64}),
        (Oracle, 6, 2, {"batch_size": 5, "prefill_chunk_size": 7}),
        (TreeOracle, 5, 3, {"batch_size": 3, "num_threads": 3}),
    ]:
        predictor = load(tiny_model, kind(PROMPTS, plain, length, right), "exact", **shared, **options)
        poison_cache(predictor)
        results = predictor.generate(PROMPTS)
        assert answers(results) == answers(plain)
        assert sum(result.stats.accepted for result in results) > 20
        assert is_idle(predictor)


@pytest.mark.no_cover
@settings(derandomize=True, max_examples=25, deadline=None, database=None, phases=[Phase.generate])
@given(
    kind=st.sampled_from([Oracle, TreeOracle]),
    length=st.integers(1, 12),
    right=st.integers(0, 12),
    blocks=st.integers(9, 16),
    batch_size=st.integers(1, 5),
    chunk=st.integers(1, 130),
    step_tokens=st.none() | st.integers(1, 20),
    seed=st.integers(0, 2**63 - 1),
)
def test_any_schedule_equals_plain(
    tiny_model, kind, length, right, blocks, batch_size, chunk, step_tokens, seed
):
    baseline = load(tiny_model, seed=seed)
    plain = baseline.generate(PROMPTS)
    drafter = kind(PROMPTS, plain, length, right)
    drafter.max_step_tokens = step_tokens
    options = {"batch_size": batch_size, "prefill_chunk_size": chunk, "seed": seed}
    predictor = load(tiny_model, drafter, "exact", kv_cache_memory=blocks * block_bytes(baseline), **options)
    poison_cache(predictor)
    assert answers(predictor.generate(PROMPTS)) == answers(plain)
    assert is_idle(predictor)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", [None, Oracle, TreeOracle])
def test_a_preempted_request_gets_the_same_answer(tiny_model, mode, kind):
    prompts, shared = ["a", "bb", "ccc", "dddd"], {"max_length": 70, "ignore_eos": True, **MODES[mode]}
    baseline = load(tiny_model, **shared)
    plain = baseline.generate(prompts)
    drafter = kind(prompts, plain, 4, 3) if kind else "none"
    predictor = load(tiny_model, drafter, batch_size=4, kv_cache_memory=7 * block_bytes(baseline), **shared)
    passes = record_passes(predictor)
    assert answers(predictor.generate(prompts)) == answers(plain)
    assert sum(feed.start == 0 for feeds in passes for feed in feeds) > len(prompts)
    assert is_idle(predictor)


@pytest.mark.parametrize(
    "option",
    [
        {"temperature": 0.4},
        {"top_k": 3},
        {"top_p": 0.4},
        {"min_p": 0.3},
        {"repetition_penalty": 3},
        {"presence_penalty": -2},
        {"frequency_penalty": 3},
        {"frequency_penalty": 3, "penalty_window": 5},
        {"logit_bias": {"97": 4, "98": -2}},
        {"temperature_last": True, "temperature": 2, "min_p": 0.2},
        {"decode_strategy": "greedy_search"},
    ],
    ids=str,
)
def test_each_option_acts_and_reaches_the_verify_path(tiny_model, option):
    shared = {"seed": 1, "top_p": 1, "max_length": 40}
    plain = load(tiny_model, **shared | option).generate(PROMPTS)
    assert answers(plain) != answers(load(tiny_model, **shared).generate(PROMPTS))
    for kind in (Oracle, TreeOracle):
        predictor = load(tiny_model, kind(PROMPTS, plain, 12), "exact", **shared | option)
        assert answers(predictor.generate(PROMPTS)) == answers(plain)


@pytest.mark.parametrize(("right", "steps", "accepted"), [(0, 21, 0), (1, 11, 10), (3, 6, 15), (4, 5, 16)])
def test_statistics_count_what_happened(tiny_model, right, steps, accepted):
    shared = {"temperature": 0, "max_length": 21, "ignore_eos": True}
    plain = load(tiny_model, **shared).generate(["abc"])
    predictor = load(tiny_model, Oracle(["abc"], plain, 4, right), "exact", **shared)
    passes = record_passes(predictor)
    (result,) = predictor.generate(["abc"])
    assert answers([result]) == answers(plain)
    assert (result.stats.prompt_tokens, result.stats.steps, result.stats.accepted) == (3, steps, accepted)
    assert result.stats.drafted == sum(len(feed.draft) for (feed,) in passes) > 0
    assert (plain[0].stats.steps, plain[0].stats.drafted) == (21, 0)


def test_a_long_prompt_is_fed_in_chunks_while_others_decode(tiny_model):
    predictor = load(tiny_model, batch_size=2, prefill_chunk_size=10, ignore_eos=True)
    passes = record_passes(predictor)
    predictor.generate(["ab", "c" * 35, "d"])
    sizes = [[len(feed.tokens) for feed in feeds] for feeds in passes]
    assert sizes[:5] == [[2, 8], [1, 10], [1, 10], [1, 7], [1, 1]]
    assert max(map(len, sizes)) == 2


@pytest.mark.parametrize(
    ("storage", "tolerance"), [(STORAGES[0], 1e-4), (STORAGES[1], 0.05), (STORAGES[3], 0.15)]
)
def test_the_engine_runs_on_the_twins(tiny_model, monkeypatch, storage, tolerance):
    prompts, shared = PROMPTS[:2], {"seed": 3, "max_length": 12, "repetition_penalty": 1.2, **storage}
    native = load(tiny_model, **shared).generate(prompts)
    if load_ops(1).name == "avx2":
        monkeypatch.setattr(PlainOps, "interpreter", Avx2Interpreter)
    monkeypatch.setenv("PREDICTOR_KERNELS", "plain")
    predictor = load(tiny_model, TreeOracle(prompts, native, 3), "exact", batch_size=2, **shared)
    poison_cache(predictor)
    assert "plain Paddle" in predictor.describe()
    assert "lossless up to rounding" in predictor.describe()
    for ours, theirs in zip(native, predictor.generate(prompts), strict=True):
        assert theirs.token_ids == ours.token_ids
        assert theirs.logprobs == pytest.approx(ours.logprobs, abs=tolerance)
        assert theirs.stats.accepted > 0
