import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from predictor import PredictorError
from predictor.arguments import GenerationSettings
from predictor.drafters._payoff import PROBE_SHARE
from predictor.drafters.base import Order, Step, Terms
from predictor.drafters.draft_head import emitting_rows
from predictor.evaluation.internals import engine_of
from predictor.runtime.runner import runners_on_one_cache
from predictor.state.draft import NO_DRAFT
from predictor.state.request import Request
from tests.heads import hidden_states, steps_of
from tests.internals import is_idle
from tests.scripted import POLICIES, PROMPTS, TreeOracle, answers, load, total
from tests.tiny_model import write_tiny_model

METHODS = ["draft_head", "auto"]
GREEDY = {"temperature": 0, "ignore_eos": True, "speculate_draft_policy": "fixed"}


def with_head(model, head, method="draft_head", strategy=None, **options):
    return load(model, method, strategy, draft_model_name_or_path=str(head), **options)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("method", METHODS)
def test_the_answers_are_plain_decodings_to_the_bit(head_target, trained_head, method, policy):
    options = {"seed": 0, "batch_size": 3, "prefill_chunk_size": 16, "cache_prompt": True}
    predictor = with_head(head_target, trained_head, method, speculate_draft_policy=policy, **options)
    plain, steps = load(head_target, seed=0), steps_of(predictor)
    for settings in ({"temperature": 0}, {"temperature": 1, "top_p": 1, "repetition_penalty": 1.2}):
        assert answers(predictor.generate(PROMPTS, **settings)) == answers(
            plain.generate(PROMPTS, **settings)
        )
    assert "draft_head" in {step.draft.sources[node] for _, step in steps for node in step.path}
    assert is_idle(predictor)


def test_it_drafts_text_that_it_never_saw_and_auto_gains(head_target, trained_head):
    def steps(predictor):
        return total(predictor.generate(PROMPTS), "steps")

    assert steps(with_head(head_target, trained_head, **GREEDY)) < 0.7 * 24 * len(PROMPTS)
    without = steps(load(head_target, "auto", **GREEDY))
    assert steps(with_head(head_target, trained_head, "auto", **GREEDY)) < 0.8 * without


def test_margin_verifies_chains_of_at_most_a_block(head_target, trained_head):
    def drafts(margin):
        options = GREEDY | {"speculate_draft_policy": "margin", "speculate_margin": margin}
        predictor = with_head(head_target, trained_head, **options)
        steps = steps_of(predictor)
        predictor.generate(PROMPTS)
        assert all(step.draft.is_chain for _, step in steps)
        return [len(step.draft) for _, step in steps]

    assert (max(drafts(0)), max(drafts(1000))) == (6, 1)


def test_a_step_has_the_hidden_states_of_its_last_accepted_row(head_target):
    def states(drafter, batch_size):
        predictor = load(head_target, drafter, batch_size=batch_size, prefill_chunk_size=16, **GREEDY)
        engine, seen = engine_of(predictor), {}
        engine.runner.tap([1, 3, 4])
        engine.listeners.append(
            lambda job, step, _: seen.update({tuple(job.request.tokens): emitting_rows(step).numpy()[-1]})
        )
        return predictor.generate(PROMPTS), seen

    results, plain = states("none", 1)
    _, drafted = states(TreeOracle(PROMPTS, results, right=3), 3)
    assert len(drafted) < len(plain) / 2
    for tokens, hidden in drafted.items():
        assert hidden.shape == (3, 64)
        np.testing.assert_array_equal(hidden, plain[tokens])


@pytest.mark.parametrize("strategy", ["rejection", "top1", "topp_window"])
@pytest.mark.parametrize("method", METHODS)
def test_an_isolated_request_repeats_whatever_its_company(head_target, trained_head, method, strategy):
    predictor = with_head(head_target, trained_head, method, strategy, batch_size=4, temperature=1.5, top_p=1)
    together = predictor.generate(PROMPTS, seed=7)
    assert total(together, "accepted") > 10
    assert answers(together) == answers([predictor.generate([prompt], seed=7)[0] for prompt in PROMPTS])


def test_a_head_that_does_not_pay_rests_and_is_tried_again(head_target, trained_head):
    predictor = with_head(head_target, trained_head)
    drafter = engine_of(predictor).speculation.drafter
    request = Request([1, 2], 1, GenerationSettings(), 0)
    hidden = hidden_states(engine_of(predictor).runner.ops, np.ones((1, 3, 64), "f"))
    drafter.start(request, False)
    drafter.payoff.seconds, drafter.payoff.add_pass = 1.0, lambda seconds: None
    drafter.observe(
        request,
        Step(draft=NO_DRAFT, path=(), tokens=[2], rows=SimpleNamespace(hidden=hidden)),
    )

    steps = round(2.5 / PROBE_SHARE)

    def runs(token_rate):
        order = Order(request=request, limit=4, takes_trees=True, terms=Terms(token_rate=token_rate))
        return sum(bool(drafter.propose_batch([order])[0]) for _ in range(steps))

    assert runs(1e-9) == steps
    assert runs(1) == 2  # a pass takes as long as a token


@pytest.mark.parametrize(
    "storage", [{"dtype": "bfloat16"}, {"quant_type": "weight_only_int8"}, {"quant_type": "weight_only_int4"}]
)
def test_the_same_model_in_another_type_is_taken(head_target, trained_head, storage):
    results = with_head(head_target, trained_head, **GREEDY, **storage).generate(PROMPTS)
    assert answers(results) == answers(load(head_target, **GREEDY, **storage).generate(PROMPTS))
    assert total(results, "accepted") > 20


def test_another_model_is_refused_with_the_difference(head_target, trained_head, tiny_model, tmp_path):
    tuned = shutil.copytree(head_target, tmp_path / "tuned")
    weights = load_file(tuned / "model.safetensors")
    weights["model.layers.3.mlp.down_proj.weight"] *= -1
    save_file(weights, tuned / "model.safetensors")
    for model, difference in [
        (tiny_model, "num_layers is 4, not 2"),
        (write_tiny_model(tmp_path / "other", seed=1, num_hidden_layers=4), "norm weights differ"),
        (tuned, "last layer's weights differ"),
    ]:
        with pytest.raises(PredictorError, match=f"^the head [^ ]+ was trained for .*{difference}"):
            with_head(model, trained_head)


@pytest.mark.parametrize(
    ("config", "weights", "cause"),
    [
        ({"version": 2}, {}, "version 2"),
        ({"depths": [3, 2, 4]}, {}, "damaged"),
        ({"target": None}, {}, "damaged"),
        ({}, {"slots": np.zeros((1, 1), "f")}, "slots has the wrong shape"),
        ({}, {"slot_bias": np.full((6, 64), np.nan, "f")}, "not finite"),
        ({}, {"vocabulary": np.full(192, 260, "i")}, "tokens that the model lacks"),
    ],
)
def test_a_damaged_head_is_refused(head_target, trained_head, tmp_path, config, weights, cause):
    own = json.loads((trained_head / "draft_head.json").read_text())
    (tmp_path / "draft_head.json").write_text(json.dumps(own | config))
    save_file(
        load_file(trained_head / "draft_head.safetensors") | weights, tmp_path / "draft_head.safetensors"
    )
    with pytest.raises(PredictorError, match=cause):
        with_head(head_target, tmp_path)


def test_misfitting_flags_are_refused(head_target, trained_head):
    with pytest.raises(PredictorError, match="needs a head"):
        load(head_target, "draft_head")
    with pytest.raises(PredictorError, match="not a draft head's folder"):
        with_head(head_target, head_target)
    with pytest.raises(PredictorError, match="is a head; use speculate_method draft_head"):
        with_head(head_target, trained_head, "draft_model")
    with pytest.raises(PredictorError, match="leave out draft_model_quant_type"):
        with_head(head_target, trained_head, draft_model_quant_type="weight_only_int8")


def test_a_model_that_is_not_our_decoder_is_refused(head_target):
    class Wrapped:
        def __getattr__(self, name):
            return getattr(inner, name)

    inner = engine_of(load(head_target)).runner.model
    with pytest.raises(PredictorError, match="wrapped PaddleNLP model"):
        runners_on_one_cache([Wrapped()], 64, 1, 16, None)[0].tap([1])
