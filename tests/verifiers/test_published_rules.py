"""Every built-in rule against a brute-force enumeration, in the engine."""

import math
from collections import Counter
from itertools import product

import numpy as np
import pytest
from scipy import stats

from predictor import Draft, Drafter, PredictorError, Verdict, Verifier
from predictor.evaluation.internals import engine_of
from predictor.options.built_in import built_in_names
from tests.scripted import PROMPTS, Once, TreeOracle, answers, load, load_drafting, total, write_markov_model
from tests.verifiers import enumeration
from tests.verifiers.enumeration import MODEL

SAMPLING = {
    "seed": 0,
    "temperature": 1,
    "top_p": 1,
    "top_k": 4,
    "batch_size": 64,
    "speculate_draft_policy": "fixed",
}
COUNT = 640


def chain(text):
    return [text[:end] for end in range(1, len(text) + 1)]


TREE = ["b", "d", "c", "bc", "ba", "da", "cd", "cb", "cbc"]
CASES = [
    *((name, {}, chain("bcd")) for name in ("exact", "rejection", "block", "topp_window")),
    ("exact", {}, TREE),
    ("top1", {}, ["b", "a", "ab", "aa", "aac"]),
    *(("tilt", {"strength": strength}, draft) for strength in (0, 1.5) for draft in (chain("bcd"), TREE)),
    ("threshold", {}, TREE),
    ("threshold", {"threshold_acc": 0.5}, chain("bcd")),
    ("threshold", {"threshold_acc": 0.8, "threshold_single": 0.3001}, TREE),
    ("threshold", {"threshold_acc": 0.4}, TREE),
    ("relaxed", {"relaxed_topk": 2, "relaxed_delta": 0.6}, chain("bcad")),
    ("relaxed", {"relaxed_topk": 4, "relaxed_delta": 0.22}, chain("bcbb")),
    ("relaxed", {"relaxed_topk": 1, "relaxed_delta": 1}, chain("ab")),
    ("typical", {}, TREE),
    ("typical", {"posterior_threshold": 0.2, "posterior_alpha": 0.4, "fast": False}, chain("ccda")),
    ("typical", {"posterior_threshold": 0.29, "posterior_alpha": 2, "fast": False}, TREE),
    ("fly", {"entropy_thre": 0.3, "win_len": 2}, chain("cbcda")),
    ("fly", {"entropy_thre": 0.6, "win_len": 3}, chain("dabbca")),
    ("fly", {"entropy_thre": 0, "win_len": 1}, chain("ddb")),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_markov_model(tmp_path_factory.mktemp("toy"), MODEL | {">": {"a": 1}})


def steps_of(model, name, options, draft, count=COUNT, **settings):
    """The second step of each answer, which follows "a": its outcome and its account."""
    parents = [draft.index(node[:-1]) if node[1:] else -1 for node in draft]
    drafter = Once(Draft([ord(node[-1]) for node in draft], parents))
    settings = SAMPLING | {"speculate_verify_options": options, "max_length": len(draft) + 2} | settings
    predictor, seen = load(model, drafter, name, **settings), []
    engine_of(predictor).speculation.explains = True

    def note(job, step, _):
        if step.draft:
            seen.append(((bytes(step.tokens[:-1]).decode(), chr(step.tokens[-1])), job.account))
            job.fail(PredictorError("seen"))  # the rest of the answer would take most of the time

    engine_of(predictor).listeners.append(note)
    predictor.generate([">"] * count)
    assert len(seen) == count
    return seen


def test_every_rule_is_enumerated():
    assert {name for name, _, _ in CASES} == set(built_in_names("verifiers"))


# With top_k a row's top tokens are all its support; without it, the op is asked again.
@pytest.mark.parametrize("top_k", [0, pytest.param(4, marks=[pytest.mark.slow, pytest.mark.no_cover])])
@pytest.mark.parametrize(("name", "options", "draft"), CASES, ids=str)
def test_outcomes_and_stated_chances_are_those_of_the_enumeration(model, name, options, draft, top_k):
    expected = {case: p for case, p in getattr(enumeration, name)(draft, **options).items() if p > 1e-9}
    seen = steps_of(model, name, options, draft, top_k=top_k)
    counts = Counter(outcome for outcome, _ in seen)
    assert counts.keys() <= expected.keys()
    for outcome, chance in expected.items():
        assert stats.binomtest(counts[outcome], COUNT, min(chance, 1)).pvalue > 1e-5, outcome
    for outcome, account in seen:
        assert math.prod(account.chances) == pytest.approx(expected[outcome], abs=1e-3)
        assert len(account.reasons) >= len(outcome[0])


@pytest.mark.parametrize(
    ("name", "options", "draft", "settings", "outcome"),
    [
        # ln(0.5 / 0.3) is 0.51, and ln(0.35 / 0.12) is 1.07.
        ("tilt", {"strength": 0.5}, "bcd", {}, ("", "a")),
        ("tilt", {"strength": 0.52}, "bcd", {}, ("bc", "b")),
        ("tilt", {"strength": 1.08}, "bcd", {}, ("bcd", "a")),
        ("tilt", {"strength": 0.52}, "bcd", {"logit_bias": {98: -0.02}}, ("", "a")),
        ("tilt", {"strength": 0.1}, "cc", {"presence_penalty": 1, "logit_bias": {99: 0.6}}, ("c", "b")),
        ("relaxed", {"relaxed_delta": 0.21}, "bcd", {}, ("bc", "b")),
        ("relaxed", {"begin_thinking_phase_token": ord("<")}, "bcd", {}, ("", "a")),
        ("relaxed", {"begin_thinking_phase_token": ord(">")}, "bcd", {}, ("bcd", "a")),
        (
            "relaxed",
            {"begin_thinking_phase_token": ord(">"), "end_thinking_phase_token": 97},
            "b",
            {},
            ("", "a"),
        ),
        ("relaxed", {"end_thinking_phase_token": ord("<")}, "b", {}, ("b", "c")),
        ("fly", {"win_len": 3}, "bcbc", {}, ("bcbc", "b")),
        ("fly", {"win_len": 3}, "bcb", {}, ("", "a")),
        ("fly", {"win_len": 3, "entropy_thre": 1.1}, "bcbc", {}, ("", "a")),
    ],
)
def test_greedy_decoding(model, name, options, draft, settings, outcome):
    ((ours, account),) = steps_of(model, name, options, chain(draft), 1, temperature=0, **settings)
    assert (ours, set(account.chances)) == (outcome, {1})


@pytest.mark.parametrize(
    ("name", "options", "settings"),
    [
        ("tilt", {"strength": 0}, {"temperature": 1.5}),
        ("threshold", {}, {"temperature": 1.5}),
        ("threshold", {"threshold_acc": 0.1, "threshold_single": 0.1}, {"temperature": 0}),
        ("typical", {"fast": False}, {"temperature": 0}),
        ("relaxed", {"relaxed_topk": 1}, {"temperature": 0, "repetition_penalty": 1.3}),
        ("block", {}, {"temperature": 0}),
    ],
)
def test_where_a_rule_says_that_it_matches_plain_decoding_it_does(tiny_model, name, options, settings):
    plain = load(tiny_model, seed=0, **settings).generate(PROMPTS)
    drafter = TreeOracle(PROMPTS, plain, right=3) if name in ("tilt", "threshold") else "auto"
    predictor = load(tiny_model, drafter, name, seed=0, speculate_verify_options=options, **settings)
    assert "the text of plain decoding" in predictor.describe()
    assert answers(predictor.generate(PROMPTS)) == answers(plain)


@pytest.mark.slow
@pytest.mark.no_cover
@pytest.mark.parametrize("strength", [0.5, 2, 4])
def test_the_tilt_keeps_its_bounds_and_reaches_them(tmp_path, strength):
    """Measured from the chances that it states, which the enumeration above confirms."""
    worst = np.zeros(3)
    # The shares at which the total variation, and the KL divergence, are largest.
    boost = math.exp(strength)
    shares = [1 / (1 + boost**0.5), (strength * boost - boost + 1) / (boost - 1) ** 2, 0.01]
    for index, share in enumerate(shares):
        folder = write_markov_model(tmp_path / str(index), {">": {"a": 1}, "a": {"b": share, "c": 1 - share}})
        seen = steps_of(folder, "tilt", {"strength": strength}, ["b"], COUNT, top_k=2)
        p, r = np.array(sorted({(own.plain_chances[0], own.chances[0]) for _, own in seen})).T
        assert r.sum() == pytest.approx(1)
        figures = np.abs(np.log(r / p)).max(), np.abs(r - p).sum() / 2, (r * np.log(r / p)).sum()
        worst = np.maximum(worst, figures)
    bounds = np.array([strength, math.tanh(strength / 4), strength**2 / 8])
    assert (worst <= bounds + 1e-6).all()
    assert worst[1] == pytest.approx(bounds[1], abs=1e-5)
    assert worst[2] > 0.7 * bounds[2]


def test_the_tilt_never_emits_what_a_filter_removed(model):
    assert {text for (text, _), _ in steps_of(model, "tilt", {"strength": 50}, chain("d"), top_k=3)} == {""}


DRAFTER = {
    "a": {"a": 0.2, "b": 0.6, "c": 0.1, "d": 0.1},
    "b": {"a": 0.3, "b": 0.3, "c": 0.2, "d": 0.2},
    "c": {"a": 0.05, "b": 0.1, "c": 0.05, "d": 0.8},
    "d": {"a": 0.2, "b": 0.3, "c": 0.3, "d": 0.2},
}


@pytest.fixture(scope="module")
def draft_model(tmp_path_factory):
    return write_markov_model(tmp_path_factory.mktemp("drafter"), DRAFTER)


class Stubborn(Drafter):
    def propose(self, request, limit):
        return list(b"abc")


@pytest.mark.slow
@pytest.mark.no_cover
@pytest.mark.parametrize("drafter", ["copies", "fixed", "margin"])
def test_block_keeps_the_distribution_of_whole_sequences(model, draft_model, drafter):
    """Under `margin` a draft's length depends on its tokens."""
    options = SAMPLING | {"max_length": 6, "speculate_max_draft_token_num": 3, "speculate_margin": 0.5}
    if drafter == "copies":
        predictor = load(model, Stubborn(), "block", **options)
    else:
        predictor = load_drafting(
            model, "draft_model", draft_model, "block", **options | {"speculate_draft_policy": drafter}
        )
    results = predictor.generate([">"] * 3000)
    assert 0 < total(results, "accepted") < total(results, "drafted")
    chances = {
        "".join(text): math.prod(MODEL[x][y] for x, y in zip(("a", *text), text, strict=False))
        for text in product(MODEL, repeat=4)
    }
    counts, common = (
        Counter(result.text[1:5] for result in results),
        [t for t, p in chances.items() if p > 2e-3],
    )
    seen, expected = [counts[text] for text in common], [3000 * chances[text] for text in common]
    assert stats.chisquare([*seen, 3000 - sum(seen)], [*expected, 3000 - sum(expected)]).pvalue > 0.001


@pytest.mark.slow
@pytest.mark.no_cover
def test_with_a_sampling_draft_model_block_accepts_more_than_rejection(model, draft_model):
    def accepted(name):
        options = SAMPLING | {"max_length": 5, "speculate_max_draft_token_num": 3}
        predictor, counts = load_drafting(model, "draft_model", draft_model, name, **options), []
        engine_of(predictor).listeners.append(
            lambda job, step, _: job.stats.steps == 2 and counts.append(len(step.path))
        )
        predictor.predict([">"] * 2000)
        assert np.mean(counts) == pytest.approx(
            enumeration.accepted_from_a_sampled_draft(DRAFTER, 3, name == "block"), abs=0.08
        )
        return np.mean(counts)

    assert accepted("block") > accepted("rejection") + 0.1


@pytest.mark.parametrize("proposals", [0, 1, 16])
@pytest.mark.parametrize(("drafted", "weight"), [("a", 1), ("b", 0.5), (None, 0.95), (None, 0.8)])
def test_the_residual_is_drawn_alike_by_proposals_and_from_the_whole_row(
    model, monkeypatch, proposals, drafted, weight
):
    class Keeping(Verifier):
        sees_empty_drafts, rows = True, []

        def verify(self, draft, rows, request):
            self.rows.append(rows[0])
            return Verdict((), rows[0].drawn)

    monkeypatch.setattr("predictor.runtime.row.MAX_PROPOSALS", proposals)
    load(model, Once(), Keeping(), **SAMPLING, max_length=2).predict(["a", "c"])
    p, q = (next(r for r in Keeping.rows if r.top_probs[0] == pytest.approx(top)) for top in (0.5, 0.35))
    theirs = {drafted: 1} if drafted else MODEL["c"]
    weights = {ord(token): max(weight * own - theirs.get(token, 0), 0) for token, own in MODEL["a"].items()}
    chances = enumeration.normalised(weights | {None: 1 - weight})
    seen = Counter(p.draw_residual(ord(drafted) if drafted else q, weight, stream) for stream in range(1500))
    assert seen.keys() == chances.keys()
    assert (
        stats.chisquare([seen[end] for end in chances], [1500 * c for c in chances.values()]).pvalue > 0.001
    )
