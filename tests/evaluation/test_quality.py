import pytest
import torch
from transformers import AutoModelForCausalLM

from predictor import PredictorArgument
from predictor.arguments import request_settings
from predictor.evaluation.internals import DraftingClock, SharedModels, engine_of, tokenizer_of
from predictor.evaluation.quality import score_answer


@pytest.fixture
def arguments(tiny_model):
    return PredictorArgument(model_name_or_path=str(tiny_model), speculate_method="none", seed=3)


def test_a_plain_answer_scores_as_it_was_drawn(arguments):
    predictor = SharedModels().fresh(arguments)
    own = {
        "max_length": 150,
        "ignore_eos": True,
        "top_k": 3,
        "repetition_penalty": 1.5,
        "presence_penalty": 1,
    }
    (result,) = predictor.generate(["hello"], **own)
    score = score_answer(predictor, "hello", result.token_ids, request_settings(arguments, own))
    assert score == (pytest.approx(sum(result.logprobs)), 0)
    cache = engine_of(predictor).runner.cache
    assert cache.free_blocks == cache.total_blocks


def test_a_foreign_answer_scores_as_in_transformers(arguments, tiny_model):
    predictor, answer = SharedModels().fresh(arguments), list(range(40, 140))
    prompt = tokenizer_of(predictor).encode_prompt("ab" * 140).token_ids
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(tiny_model)(torch.tensor([prompt + answer])).logits
    rows = logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    own = rows[range(100), answer]
    score = score_answer(
        predictor, "ab" * 140, answer, request_settings(arguments, {"top_k": 90, "top_p": 1})
    )
    assert score.logprob == pytest.approx(own.sum().item(), abs=0.01)
    assert 0 < score.undrawable == ((rows > own[:, None]).sum(-1) >= 90).sum()


def test_fresh_predictors_share_weights_but_not_drafters(arguments):
    arguments.speculate_method = "inference_with_reference"
    models = SharedModels()
    first, second = engine_of(models.fresh(arguments)), engine_of(models.fresh(arguments))
    assert first.runner.model is second.runner.model
    assert first.speculation.drafter is not second.speculation.drafter
    arguments.quant_type = "weight_only_int8"
    assert engine_of(models.fresh(arguments)).runner.model.storage == "weight_only_int8"


def test_the_drafting_clock_runs_and_leaves_the_answer_alone(arguments):
    arguments.speculate_method = "inference_with_reference"
    models = SharedModels()
    timed, untimed = models.fresh(arguments), models.fresh(arguments)
    clock = DraftingClock(timed)
    assert timed.predict(["ab ab"], max_length=9) == untimed.predict(["ab ab"], max_length=9)
    assert clock.seconds > 0
