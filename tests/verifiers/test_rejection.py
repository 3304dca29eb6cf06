"""`rejection` keeps the distribution, and a text that depends on its drafts depends on nothing else."""

from collections import Counter
from itertools import product

import pytest
from scipy import stats

from predictor import Draft, Verdict
from predictor.verifiers.rejection import Rejection
from tests.internals import block_bytes, is_idle, record_passes, simulate_time
from tests.scripted import PAIRS, Once, answers, load, load_drafting, total, write_markov_model

TARGET = {
    ">": {"a": 1},
    "a": {"a": 0.5, "b": 0.3, "c": 0.2},
    "b": {"a": 0.2, "b": 0.2, "c": 0.6},
    "c": {"a": 0.3, "b": 0.45, "c": 0.25},
}
# Sure after some tokens and not after others, so that a draft's length depends on its tokens.
DRAFT = {
    "a": {"a": 0.1, "b": 0.15, "c": 0.75},
    "b": {"a": 0.3, "b": 0.3, "c": 0.4},
    "c": {"a": 0.85, "b": 0.1, "c": 0.05},
}
SAMPLING = {"seed": 0, "temperature": 1, "top_p": 1, "batch_size": 64}
COUNT = 600


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_markov_model(tmp_path_factory.mktemp("target"), TARGET)


@pytest.fixture(scope="module")
def draft(tmp_path_factory):
    return write_markov_model(tmp_path_factory.mktemp("draft"), DRAFT)


class Proposal:
    def __init__(self, **shares):
        self.shares = [shares.get(chr(token), 0.0) for token in range(260)]

    def probability(self, token):
        return self.shares[token]

    def probabilities(self):
        return self.shares


@pytest.mark.parametrize(
    ("token", "proposal", "accepted", "remainder"),
    [
        pytest.param("b", None, 0.3, {"a": 5 / 7, "c": 2 / 7}, id="a copy is a point mass"),
        pytest.param("z", None, 0, TARGET["a"], id="an impossible token"),
        pytest.param("a", Proposal(a=0.4, b=0.6), 1, {}, id="p over q"),
        pytest.param("b", Proposal(a=0.4, b=0.6), 0.5, {"a": 1 / 3, "c": 2 / 3}, id="p under q"),
        pytest.param("c", Proposal(b=0.5, c=0.5), 0.4, {"a": 1}, id="one token remains"),
    ],
)
def test_worked_cases(target, token, proposal, accepted, remainder):
    drafter = Once(Draft(token.encode(), distributions=proposal and [proposal]))
    results = load(target, drafter, "rejection", max_length=3, **SAMPLING).generate([">"] * COUNT)
    shares = {(1, token): accepted} | {(0, other): (1 - accepted) * p for other, p in remainder.items()}
    counts = Counter((result.stats.accepted, result.text[1]) for result in results)
    expected = {case: share for case, share in shares.items() if share}
    assert {case: count / COUNT for case, count in counts.items()} == pytest.approx(expected, abs=0.06)


def fit(predictor, **settings):
    """The p-value of three tokens, of which the first two may be drafted at once."""
    results = predictor.generate(["acabacab>"] * COUNT, max_length=4, reference="acab", **settings)
    assert 0 < total(results, "accepted") < total(results, "drafted")
    counts, texts = Counter(result.text[1:] for result in results), list(product("abc", repeat=3))
    expected = [COUNT * TARGET["a"][x] * TARGET[x][y] * TARGET[y][z] for x, y, z in texts]
    return stats.chisquare([counts["".join(text)] for text in texts], expected).pvalue


@pytest.mark.slow
@pytest.mark.no_cover
@pytest.mark.parametrize(("drafter", "policy"), PAIRS)
def test_the_distribution_is_kept(target, draft, drafter, policy):
    predictor = load_drafting(target, drafter, draft, "rejection", speculate_draft_policy=policy, **SAMPLING)
    assert fit(predictor, speculate_max_draft_token_num=2) > 0.001


@pytest.mark.no_cover
@pytest.mark.parametrize(
    ("drafter", "p_min"),
    [("auto", 0.01), ("auto+model", 0.01), ("draft_model", 0.6), ("inference_with_reference", 0)],
)
def test_the_distribution_is_kept_under_draft_limits(target, draft, drafter, p_min):
    predictor = load_drafting(target, drafter, draft, "rejection", speculate_draft_policy="fixed", **SAMPLING)
    limits = {"speculate_max_draft_token_num": 2, "speculate_min_draft_token_num": 2}
    assert fit(predictor, speculate_min_confidence=p_min, **limits) > 0.001


class NoRemainder(Rejection):
    """The classic mistake: after a rejection, draws from p itself."""

    def verify(self, draft, rows, request):
        path, _ = super().verify(draft, rows, request)
        return Verdict(path, rows[len(path)].drawn)


def test_the_fit_fails_for_a_skewed_rule(target, draft):
    assert fit(load_drafting(target, "draft_model", draft, NoRemainder, **SAMPLING)) < 1e-6


@pytest.mark.no_cover
@pytest.mark.parametrize("strategy", ["rejection", "topp_window", "top1"])
@pytest.mark.parametrize(
    ("drafter", "policy"),
    [("auto", "cost"), ("auto+model", "cost"), ("draft_model", "cost"), ("draft_model", "margin")],
)
def test_an_isolated_text_depends_on_its_request_alone(
    target, draft, tmp_path, monkeypatch, drafter, policy, strategy
):
    prompts, shared = ["abcabc", "ccbaab", "abacbc" * 3, "b"], {"max_length": 36, "top_p": 1}
    each = [{"seed": seed} for seed in range(4)]

    def new(**options):
        return load_drafting(
            target, drafter, draft, strategy, speculate_draft_policy=policy, **shared, **options
        )

    expected = [answers(new().generate([p], **own))[0] for p, own in zip(prompts, each, strict=True)]
    assert expected != answers(load(target, **shared).generate(prompts, each))

    memory = {} if drafter == "draft_model" else {"draft_memory": str(tmp_path / "memory")}
    earlier = new(**memory)
    earlier.generate(prompts, temperature=0)
    assert answers(earlier.generate(prompts[::-1], each[::-1])) == expected[::-1]

    crowded = new(batch_size=5, prefill_chunk_size=5, kv_cache_memory=4 * block_bytes(earlier), **memory)
    simulate_time(crowded, monkeypatch, lambda rows: rows**2, lambda rows: 50 * rows)
    passes = record_passes(crowded)
    assert answers(crowded.generate(["cab", *prompts], [{"temperature": 0}, *each]))[1:] == expected
    assert sum(feed.start == 0 for feeds in passes for feed in feeds) > 5, "none was preempted"
    assert is_idle(crowded)
