"""The built-in drafters and policies, end to end: what they may not change, and the limits that they obey."""

import pytest

from predictor import Draft, Drafter
from tests.internals import block_bytes, is_idle, poison_cache, record_passes, simulate_time
from tests.scripted import DRAFTERS, PAIRS, PROMPTS, answers, load, load_drafting, total, write_reciter

EACH = [
    {"temperature": 0},
    {"seed": 1},
    {"temperature": 0, "repetition_penalty": 1.3},
    {"seed": 2, "temperature": 0.3, "min_length": 9},
    {"seed": 3, "top_k": 3, "frequency_penalty": 0.5},
]
# Seconds for a pass of the target and of a draft model, at which `cost` finds that drafts pay.
CHEAP_ROWS = (lambda rows: 1 + rows / 100, lambda _: 0.01)


def load_with_copy(model, drafter, strategy="exact", **options):
    """Any draft model is a rough copy of the target, so it is often right and often wrong."""
    if drafter in ("auto+model", "draft_model"):
        options["draft_model_quant_type"] = "weight_only_int4"
    return load_drafting(model, drafter, model, strategy, **options)


@pytest.mark.no_cover
@pytest.mark.parametrize(("drafter", "policy"), PAIRS)
def test_a_batch_equals_plain(tiny_model, monkeypatch, drafter, policy):
    plain = load(tiny_model).generate(PROMPTS, EACH)
    options = {"speculate_draft_policy": policy, "batch_size": 3, "prefill_chunk_size": 17}
    predictor = load_with_copy(tiny_model, drafter, **options)
    simulate_time(predictor, monkeypatch, *CHEAP_ROWS)
    poison_cache(predictor)
    for reference in (None, [result.text for result in plain]):
        results = predictor.generate(PROMPTS, EACH, reference=reference)
        assert answers(results) == answers(plain)
        assert is_idle(predictor)
    assert total(results, "accepted") > 0


@pytest.mark.no_cover
@pytest.mark.parametrize(("drafter", "policy"), PAIRS)
def test_preempted_requests_equal_plain(tiny_model, monkeypatch, drafter, policy):
    prompts, shared = ["a", "bb", "ccc", "dddd", "e"], {"max_length": 40, "ignore_eos": True}
    baseline = load(tiny_model, **shared)
    plain = baseline.generate(prompts, EACH)
    options = {
        "speculate_draft_policy": policy,
        "batch_size": 4,
        "kv_cache_memory": 5 * block_bytes(load_with_copy(tiny_model, drafter)),
    }
    predictor = load_with_copy(tiny_model, drafter, **options, **shared)
    simulate_time(predictor, monkeypatch, *CHEAP_ROWS)
    passes = record_passes(predictor)
    results = predictor.generate(prompts, EACH)
    assert answers(results) == answers(plain)
    assert total(results, "accepted") > 0
    assert sum(feed.start == 0 for feeds in passes for feed in feeds) > len(prompts), "none was preempted"
    assert is_idle(predictor)


@pytest.mark.parametrize(("drafter", "policy"), PAIRS[:9])
def test_every_length_limit_and_the_last_slot_equal_plain(tiny_model, drafter, policy):
    prompts = ["abcabcabcabc"] * 21
    each = [{"max_length": n, "temperature": n % 2, "seed": 4} for n in [*range(1, 21), 99]]
    shared = {"total_max_length": 32, "ignore_eos": True, "batch_size": 8}
    predictor = load_with_copy(tiny_model, drafter, speculate_draft_policy=policy, **shared)
    poison_cache(predictor)
    results = predictor.generate(prompts, each)
    assert answers(results) == answers(load(tiny_model, **shared).generate(prompts, each))
    assert [len(result.token_ids) for result in results] == [*range(1, 21), 20]
    assert is_idle(predictor)


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_a_closed_stream_frees_both_caches(tiny_model, drafter):
    predictor = load_with_copy(tiny_model, drafter, max_length=200, ignore_eos=True, seed=0)
    stream = predictor.stream_predict("abc")
    next(stream), next(stream)
    assert not is_idle(predictor)
    stream.close()
    assert is_idle(predictor)


class Fading(Drafter):
    """Four right guesses for a model that recites the alphabet, each less sure than the last."""

    def propose(self, request, limit):
        return Draft(range(request.tokens[-1] + 1, request.tokens[-1] + 5), confidences=[0.9, 0.7, 0.5, 0.3])


def first_drafts(predictor, each):
    """The size of each request's draft in the first pass after the prompts."""
    passes = record_passes(predictor)
    assert {r.text for r in predictor.generate(["a"] * len(each), each)} == {"bcdefghijklmnopqrstuvwxy"}
    return [len(feed.draft) for feed in passes[1]]


def limits(n_max=None, n_min=0, p_min=0):
    return {
        "speculate_max_draft_token_num": n_max,
        "speculate_min_draft_token_num": n_min,
        "speculate_min_confidence": p_min,
    }


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    return write_reciter(tmp_path_factory.mktemp("reciter"), "abcdefghijklmnopqrstuvwxyz")


def test_each_request_in_a_batch_has_its_own_draft_limits(reciter):
    cases = [
        (limits(), 4),
        (limits(n_max=2), 2),
        (limits(n_max=0), 0),
        (limits(n_min=4), 4),
        (limits(n_min=5), 0),
        (limits(p_min=0.5), 3),
        (limits(p_min=0.95), 0),
        (limits(n_min=3, p_min=0.6), 0),
    ]
    each, sizes = zip(*cases, strict=True)
    assert first_drafts(load(reciter, Fading(), batch_size=8), each) == list(sizes)


@pytest.mark.parametrize("strategy", ["exact", "rejection"])
@pytest.mark.parametrize("drafter", DRAFTERS[:3])
def test_the_built_in_drafters_obey_the_limits(reciter, drafter, strategy):
    options = {"speculate_draft_policy": "fixed", "batch_size": 6, "temperature": 0}
    predictor = load_drafting(reciter, drafter, reciter, strategy, **options)
    each = [
        limits(),
        limits(n_max=9),
        limits(n_max=0),
        limits(3, n_min=3),
        limits(3, n_min=4),
        limits(p_min=1),
    ]
    each = [own | {"reference": "bcdefghijklmnopqrstuvwxyz"} for own in each]
    assert first_drafts(predictor, each) == [5, 9, 0, 3, 0, 0]
