"""What a plug-in is given, and a verifier's options for one request."""

import math

import numpy as np
import pytest

from predictor import Drafter, DraftPolicy, Explanation, PredictorError, Verdict, Verifier
from predictor.evaluation.internals import engine_of
from predictor.runtime.sampler import Sampler
from tests.scripted import PROMPTS, Once, answers, load

SAMPLING = {"seed": 0, "temperature": 1, "top_p": 1, "ignore_eos": True}
NGRAMS = {"speculate_max_draft_token_num": 4, **SAMPLING}


class Always(Verifier):
    sees_empty_drafts = True

    def __init__(self, text="z"):
        self.text, self.rows = text, []

    def on_model_loaded(self, model):
        self.model, (self.token,) = model, model.tokenizer.encode(self.text)

    def verify(self, draft, rows, request):
        self.rows.append(rows[0])
        return Verdict([], self.token)


class Repeats(Drafter):
    def __init__(self, text):
        self.text = text

    def on_model_loaded(self, model):
        self.tokens = model.tokenizer.encode(self.text)

    def propose(self, request, limit):
        return self.tokens


class AtMost(DraftPolicy):
    def __init__(self, count):
        self.count = count

    def on_model_loaded(self, model):
        self.count = min(self.count, model.num_layers)

    def size(self, draft):
        return min(self.count, len(draft))


def test_a_verifier_is_told_the_model_and_may_decide_every_step(tiny_model):
    predictor = load(tiny_model, Once(), verifier := Always(), max_length=5, total_max_length=100)
    assert predictor.predict(["a"]) == ["zzzzz"]
    model = verifier.model
    assert (model.vocab_size, model.hidden_size, model.num_layers, model.context_length) == (260, 64, 2, 100)
    assert (model.end_token_ids, model.tokenizer) == ({256, 258}, predictor.tokenizer)
    assert predictor.tokenizer.decode(predictor.tokenizer.encode("héllo")) == "héllo"
    assert predictor.tokenizer.token_bytes(0xC3) == b"\xc3"
    assert predictor.predict(["a"], speculate_max_draft_token_num=0) != ["zzzzz"]


def test_drafters_and_policies_take_options(tiny_model):
    options = {"speculate_drafter_options": {"text": "abcd"}, "speculate_policy_options": '{"count": 3}'}
    predictor = load(tiny_model, Repeats, speculate_draft_policy=AtMost, max_length=4, **options, **SAMPLING)
    drafts = []
    engine_of(predictor).listeners.append(lambda job, step, _: drafts.append(bytes(step.draft.tokens)))
    predictor.predict(["a"])
    assert drafts[:2] == [b"", b"ab"]
    for name, value in options.items():
        with pytest.raises(PredictorError, match=f"is built in, and takes no {name}"):
            load(tiny_model, "auto", **{name: value})


def test_a_call_may_bring_its_own_verifier(tiny_model):
    predictor = load(
        tiny_model, "auto", "tilt", speculate_verify_options={"strength": 0}, max_length=3, seed=0
    )
    each = [
        {"speculate_verify_strategy": Always("x")},
        {"speculate_verify_strategy": Always, "speculate_verify_options": {"text": "y"}},
        {},
    ]
    texts = [result.text for result in predictor.generate(["a"] * 3, each, seed=1)]
    assert texts == ["xxx", "yyy", *load(tiny_model, max_length=3).predict(["a"], seed=1)]


def test_a_requests_options_are_laid_over_the_predictors(tiny_model):
    def answer(strategy, options, **own):
        predictor = load(
            tiny_model, "inference_with_reference", strategy, speculate_verify_options=options, **NGRAMS
        )
        return answers(predictor.generate(PROMPTS, **own))

    strong = answer("tilt", {"strength": 6})
    assert (
        answer("tilt", {"strength": 0}, speculate_verify_options={"strength": 6})
        == strong
        != answer("tilt", {})
    )
    assert (
        answer(None, {}, speculate_verify_strategy="tilt", speculate_verify_options={"strength": 6}) == strong
    )
    assert answer("tilt", {"strength": 6}, speculate_verify_strategy="exact") == answer("exact", {})
    both = answer("relaxed", {"relaxed_topk": 50, "relaxed_delta": 0.9})
    assert answer("relaxed", {"relaxed_topk": 50}, speculate_verify_options={"relaxed_delta": 0.9}) == both
    assert both != answer("relaxed", {"relaxed_delta": 0.9})


@pytest.mark.parametrize(
    ("strategy", "options", "message"),
    [
        ("tilt", {"strenght": 1}, "tilt has no option 'strenght' .*did you mean strength"),
        ("tilt", {"strength": -1}, "strength must be .*0 to 50"),
        ("fly", {"win_len": 2.5}, "win_len must be"),
        ("typical", {"x": 1}, "it has posterior_threshold, posterior_alpha, fast"),
        ("block", {"x": 1}, "block takes no speculate_verify_options"),
    ],
)
def test_bad_options_are_refused_by_name_at_load_and_for_a_request(tiny_model, strategy, options, message):
    with pytest.raises(PredictorError, match=message):
        load(tiny_model, "auto", strategy, speculate_verify_options=options)
    with pytest.raises(PredictorError, match=message):
        load(tiny_model, "auto", strategy).predict(["a"], speculate_verify_options=options)


def test_a_request_cannot_construct_the_predictors_plug_in_anew(tiny_model):
    predictor = load(tiny_model, "auto", Always, speculate_verify_options={"text": "x"})
    with pytest.raises(PredictorError, match="can't change the speculate_verify_options of a plug-in"):
        predictor.predict(["a"], speculate_verify_options={"text": "y"})


def test_fly_gets_drafts_that_are_longer_than_its_window(tiny_model):
    assert "can't fire" not in load(tiny_model, "inference_with_reference", "fly").describe()
    assert "needs speculate_max_draft_token_num > 6" in load(tiny_model, "auto", "fly", **NGRAMS).describe()


@pytest.mark.parametrize(
    "settings", [{}, {"top_p": 0.3}, {"top_p": 0.8}, {"temperature": 0, "repetition_penalty": 2}], ids=str
)
def test_a_row_gives_its_entropy_and_support_without_being_fetched(tiny_model, monkeypatch, settings):
    load(tiny_model, Once(), verifier := Always(), max_length=4, **SAMPLING | settings).predict(["az"])
    widths, summarise = [], Sampler._summarise
    monkeypatch.setattr(
        Sampler, "_summarise", lambda *given: widths.append((out := summarise(*given)).shape[1]) or out
    )
    for row in verifier.rows:
        widths.clear()
        entropies, unfiltered = [row.entropy, row.raw_entropy], row.unfiltered_probability(row.drawn)
        assert max(widths) < 10
        p, raw = row.probabilities(), np.exp(row.raw_logprobs())
        assert entropies == pytest.approx([-(own * np.log(own + 1e-300)).sum() for own in (p, raw)], abs=1e-4)
        assert dict(zip(*row.support(), strict=True)) == {token: p[token] for token in np.flatnonzero(p)}
        if row.position and not settings.get("repetition_penalty"):  # the first has its end tokens banned
            assert unfiltered == pytest.approx(raw[row.drawn])


def test_an_explanation_is_asked_for_only_when_wanted_and_is_checked(tiny_model):
    class Vague(Always):
        def explain_verdict(self, draft, rows, request, verdict):
            return Explanation(chances=[math.nan])

    predictor = load(tiny_model, Once(), Vague(), max_length=2)
    assert predictor.predict(["a"]) == ["zz"]
    engine_of(predictor).speculation.explains = True
    with pytest.raises(PredictorError, match=r"Vague failed: .*\[nan\] as the chances.*explain_verdict"):
        predictor.predict(["a"])
