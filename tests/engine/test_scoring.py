import pytest

from predictor import PredictorError
from predictor.predictor import pipeline_of
from tests.reference import load_reference, reference_logits, reference_logprobs
from tests.scripted import PROMPTS, load


def test_scores_are_those_of_transformers_however_the_text_is_fed(tiny_model):
    texts = [PROMPTS[2], PROMPTS[4], "x", PROMPTS[2]]
    scores = load(tiny_model).score(texts, top_logprobs=3)
    tokens = list(texts[0].encode())
    logits = reference_logits(load_reference(tiny_model), tokens[:1], tokens[1:])
    assert scores[0].token_ids == tokens[1:]
    assert scores[0].logprobs == pytest.approx(reference_logprobs(logits, tokens[1:]), abs=2e-3)
    assert [list(top) for top in scores[0].top_logprobs] == logits.topk(3).indices.tolist()
    assert scores[2].logprobs == []
    options = {"batch_size": 3, "prefill_chunk_size": 7, "cache_prompt": True, "kv_cache_memory": "80KB"}
    assert load(tiny_model, "auto", repetition_penalty=2, **options).score(texts, top_logprobs=3) == scores


def test_an_answer_gets_the_logprobs_that_it_was_written_with(tiny_model):
    predictor = load(tiny_model, chat_template=None, cache_prompt=True)
    (result,) = predictor.generate(["Hello"], regex="[a-z]{9}")
    engine = pipeline_of(predictor).engine
    reused = []
    engine.listeners.append(lambda job, *_: reused.append(job.reused))
    (score,) = predictor.score([result.text], ["Hello"])
    assert (score.token_ids, score.logprobs) == (result.token_ids, result.logprobs)
    assert reused == [result.stats.prompt_tokens - 1]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"texts": ["a", ""]}, "text 1: it is empty"),
        ({"texts": ["a" * 600]}, "text 0: the prompt is too long"),
        ({"texts": ["a"], "prompts": ["a", "b"]}, "1 texts and 2 prompts"),
        ({"texts": ["a"], "top_logprobs": -1}, "top_logprobs must be"),
    ],
)
def test_bad_input_is_refused(tiny_model, arguments, complaint):
    with pytest.raises(PredictorError, match=complaint):
        load(tiny_model).score(**arguments)
