"""Requests in one batch have their own verifier, sampling order and faults."""

import math

import pytest

from predictor import Drafter, DraftPolicy, PredictorError, Verdict, Verifier
from tests.internals import is_idle
from tests.scripted import PROMPTS, Once, answers, load, write_markov_model

TOY = {letter: {"a": 0.5, "b": 0.3, "c": 0.2} for letter in "abc"}
HOT = {"seed": 2, "temperature": 1, "top_p": 1, "speculate_max_draft_token_num": 4}


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return write_markov_model(tmp_path_factory.mktemp("toy"), TOY)


def test_each_request_of_a_batch_has_its_own_verifier(toy):
    each = [{"speculate_verify_strategy": name} for name in ("exact", "top1", "rejection", "topp_window")]
    each.append(each[3] | {"speculate_max_candidate_len": 2})
    shared = HOT | {"max_length": 80, "speculate_draft_policy": "fixed"}
    together = load(toy, "auto", batch_size=5, **shared).generate(["cabbac"] * 5, each, seed=2)
    alone = [
        load(toy, "auto", own.pop("speculate_verify_strategy"), **shared | own).generate(["cabbac"], seed=2)[
            0
        ]
        for own in each
    ]
    assert answers(together) == answers(alone)
    assert len({result.text for result in together}) == 5


def test_each_request_has_its_own_window(toy):
    predictor = load(toy, Once(b"baa"), "topp_window", batch_size=2, temperature=0, max_length=5)
    results = predictor.generate(["a", "a"], [{"speculate_verify_window": window} for window in (2, 3)])
    assert [result.text for result in results] == ["abaaa", "aaaaa"]


@pytest.mark.parametrize("name", ["evil.py:Class", "module:Class", "entry_point"])
def test_a_request_cannot_name_code(toy, name):
    with pytest.raises(PredictorError, match="speculate_verify_strategy must be block or exact or"):
        load(toy, "auto").generate(["a"], speculate_verify_strategy=name)


def test_a_plugin_sees_the_same_rows_whatever_its_batch_mates_ask_for(tiny_model):
    class Lists(Verifier):
        top_count = 2

        def verify(self, draft, rows, request):
            seen.append((rows[0].top_tokens, rows[0].raw_top_tokens, rows[0].probability(draft.tokens[0])))
            return Verdict([], 65)

    seen, wide = [], {"speculate_verify_strategy": "topp_window", "speculate_max_candidate_len": 9}
    predictor = load(tiny_model, Once(b"xy"), Lists(), batch_size=2, ignore_eos=True, **HOT)
    predictor.generate(["a"])
    predictor.generate(["a", "b"], [{}, wide])
    assert seen[0] == seen[1]
    assert len(seen[0][0]) == 2


@pytest.mark.parametrize(("is_last", "letters"), [(False, "abc"), (True, "ab")])
def test_the_temperature_comes_before_or_after_the_filters(toy, is_last, letters):
    predictor = load(toy, seed=0, temperature=50, top_p=0.75, temperature_last=is_last, max_length=400)
    (text,) = predictor.predict(["a"])
    assert set(text) == set(letters) if is_last else set(text) >= set(letters)
    if is_last:  # 0.5 against 0.3, had the temperature not acted
        assert abs(text.count("a") - 200) < 3 * math.sqrt(100)


@pytest.mark.parametrize(("window", "text"), [(0, "aaaaaa"), (1, "bababa"), (2, "bcabca"), (None, "abcabc")])
def test_penalties_count_the_window(toy, window, text):
    options = {"temperature": 0, "frequency_penalty": 5, "penalty_window": window, "max_length": 6}
    assert load(toy, **options).predict(["a"]) == [text]


def test_a_bias_moves_the_choice_but_not_the_reported_logprob(toy):
    (result,) = load(toy, temperature=0, max_length=1).generate(["a"], logit_bias={"99": 1})
    assert (result.text, result.logprobs) == ("c", [pytest.approx(math.log(0.2), abs=1e-4)])
    assert "logit_bias names token 260" in load(toy).generate(["a"], logit_bias={260: 1})[0].error


def fail_on_x(request):
    if request.tokens[0] == ord("x"):
        raise RuntimeError("only x")


class Marks(Drafter):
    """Its drafts start with the prompt's first token, so that a policy can tell whose they are."""

    def __init__(self, failing):
        self.failing = failing

    def check(self, method, request):
        if method == self.failing:
            fail_on_x(request)

    def start(self, request, is_isolated):
        self.check("start", request)

    def propose(self, request, limit):
        self.check("propose", request)
        return request.tokens[:1]

    def observe(self, request, step):
        self.check("observe", request)

    def release(self, request):
        self.check("release", request)


@pytest.mark.parametrize("failing", ["start", "propose", "observe", "release", "size", "verify"])
def test_a_fault_reaches_only_its_own_request(tiny_model, failing):
    class Picky(Verifier):
        def verify(self, draft, rows, request):
            drafter.check("verify", request)
            return Verdict([], rows[0].drawn)

        def matches_plain(self, settings):
            return True

    class Sizes(DraftPolicy):
        def size(self, draft):
            if failing == "size" and draft.tokens[0] == ord("x"):
                raise RuntimeError("only x")
            return 1

    drafter, shared = Marks(failing), {"temperature": 0, "ignore_eos": True}
    predictor = load(tiny_model, drafter, Picky(), speculate_draft_policy=Sizes(), batch_size=3, **shared)
    doomed = predictor.stream_predict("x", max_length=8, logit_bias={65: 100})
    if failing in ("start", "observe"):  # these come with its first token
        mate = predictor.stream_predict(PROMPTS[0], logit_bias={65: 100})
        next(mate)
    else:
        next(doomed)
        others = [PROMPTS[0], PROMPTS[3]]
        assert answers(predictor.generate(others)) == answers(load(tiny_model, **shared).generate(others))
    with pytest.raises(PredictorError, match="only x"):
        list(doomed)
    if failing in ("start", "observe"):
        assert "".join(mate) == "A" * 23
    assert is_idle(predictor)
