"""Worked cases, on a model where the three likeliest tokens after any letter are the next three letters."""

from collections import Counter
from string import ascii_lowercase as letters

import numpy as np
import pytest
from scipy import stats

from predictor import Draft, Verdict, Verifier
from tests.scripted import Once, load, write_markov_model

SHARES = (0.5, 0.25, 0.15, 0.1)
GREEDY = {"temperature": 0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    table = {
        last: {letters[(i + n) % 26]: p for n, p in enumerate(SHARES, 1)} for i, last in enumerate(letters)
    }
    return write_markov_model(tmp_path_factory.mktemp("letters"), table | {">": {"a": 1}})


def verified(model, strategy, draft, count=40, **options):
    """After "a", each seed's accepted text and closing token."""
    defaults = {"temperature": 1, "top_p": 1, "seed": 0, "batch_size": 32, "max_length": len(draft) + 2}
    drafter = Once(draft if isinstance(draft, Draft) else draft.encode())
    results = load(model, drafter, strategy, **defaults | options).generate([">"] * count)
    return [(r.text[1 : 1 + r.stats.accepted], r.text[1 + r.stats.accepted]) for r in results]


@pytest.mark.parametrize(
    ("draft", "options", "accepted", "closings"),
    [
        pytest.param("cdf", {"top_p": 0.7}, "cdf", "gh", id="candidates are accepted"),
        pytest.param("bef", {"top_p": 0.7}, "b", "cd", id="the third token is past top_p"),
        pytest.param("bef", {"top_p": 0.8}, "bef", "ghi", id="a larger top_p takes it in"),
        pytest.param("bef", {"speculate_max_candidate_len": 2}, "b", "cd", id="candidates are capped"),
        pytest.param("bef", {"top_k": 2}, "b", "cd", id="top_k applies"),
        pytest.param("bef", {"min_p": 0.4}, "b", "cd", id="min_p applies"),
        pytest.param("cx", {"top_k": 2, "top_p": 0.6}, "", "b", id="top_k applies before top_p"),
        pytest.param("cde", {"top_p": 0.4}, "cde", "f", id="the window holds"),
        pytest.param("bdef", {"top_p": 0.4}, "bdef", "g", id="the window follows candidates"),
        pytest.param("cdefg", {"top_p": 0.4}, "cde", "f", id="the window ends the round"),
        pytest.param("cef", {"top_p": 0.4}, "", "b", id="its first token fails"),
        pytest.param("cdf", {"top_p": 0.4}, "", "b", id="its last token fails"),
        pytest.param("bde", {"top_p": 0.4}, "b", "c", id="the draft is too short for it"),
        pytest.param("def", {"top_p": 0.4}, "", "b", id="a third token opens no window"),
        pytest.param("cde", GREEDY, "cde", "f", id="it fires when greedy"),
        pytest.param("cde", GREEDY | {"speculate_max_candidate_len": 1}, "", "b", id="it needs two"),
        pytest.param("cdx", GREEDY | {"speculate_verify_window": 1}, "cd", "e", id="a window of one"),
        pytest.param("cdex", GREEDY | {"speculate_verify_window": 3}, "", "b", id="a window of three"),
        pytest.param("", {"speculate_max_candidate_len": 1}, "", "bcde", id="no draft uses the sampler"),
    ],
)
def test_topp_window(model, draft, options, accepted, closings):
    assert set(verified(model, "topp_window", draft, **options)) == {(accepted, c) for c in closings}


def test_topp_window_closes_from_the_renormalised_candidates(model):
    counts = Counter(c for _, c in verified(model, "topp_window", "x", 900, speculate_max_candidate_len=3))
    assert stats.chisquare([counts[c] for c in "bcd"], [500, 250, 150]).pvalue > 0.01


@pytest.mark.parametrize(("least", "text"), [(1, "ab"), (4, "acde")])
def test_a_banned_token_is_never_second(tmp_path, least, text):
    table = {">": {"a": 1}, "a": {"b": 0.5, 256: 0.3, "c": 0.2}, "b": {256: 1}, "c": {"d": 1}, "d": {"e": 1}}
    options = {"speculate_verify_window": 1, "max_length": 4, "min_length": least, **GREEDY}
    predictor = load(write_markov_model(tmp_path, table), Once(b"cd"), "topp_window", **options)
    assert predictor.predict([">"]) == [text]


TREE = Draft(b"cbdcd", [-1, -1, 0, 1, 3])


@pytest.mark.parametrize(
    ("draft", "options", "accepted", "closings"),
    [
        ("bcd", {}, "bcd", "efgh"),
        ("bde", {}, "b", "cdef"),
        ("cde", GREEDY, "", "b"),
        ("bcx", {"top_k": 2}, "bc", "de"),
        (TREE, GREEDY, "bcd", "e"),
    ],
)
def test_top1(model, draft, options, accepted, closings):
    assert set(verified(model, "top1", draft, **options)) == {(accepted, c) for c in closings}


def test_a_chain_verifier_gets_the_first_chain_of_a_tree(model):
    assert set(verified(model, "topp_window", TREE, top_p=0.7)) == {("cd", "e"), ("cd", "f")}


def test_a_row_describes_the_raw_and_the_processed_distribution(model):
    class Spy(Verifier):
        top_count = 3

        def verify(self, draft, rows, request):
            self.rows = rows
            return Verdict([], rows[0].drawn)

    spy = Spy()
    verified(model, spy, "x", 1, temperature=0.5, top_k=2)
    row, (b, c, d, e) = spy.rows[0], b"bcde"
    assert [each.position for each in spy.rows] == [1, 2]
    assert row.top_tokens == row.raw_top_tokens == [b, c, d]
    assert row.top_probs == pytest.approx([0.8, 0.2, 0], abs=1e-5)
    assert row.raw_top_probs == pytest.approx(SHARES[:3], abs=1e-5)
    assert (row.probability(e), row.raw_logprob(e)) == pytest.approx((0, np.log(0.1)), abs=1e-5)
    assert np.exp(row.raw_logprobs()[b : e + 1]) == pytest.approx(SHARES, abs=1e-5)
    assert row.draw(np.arange(260), row.probabilities()) == row.drawn
    assert row.uniform() == row.uniform()
    assert len({row.uniform(1), row.uniform(2), spy.rows[1].uniform(1)}) == 3
