import os

import pytest
from transformers import AutoTokenizer

from tests.reference import load_reference, reference_logits, reference_logprobs
from tests.scripted import answers, load

pytestmark = pytest.mark.real_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "What is the capital of France?",
    "Repeat this sentence twice: The quick brown fox jumps over the lazy dog by the river.",
]
SHARED = {"chat_template": None, "num_threads": None, "max_length": 20}


def test_float32_greedy_answers_equal_those_of_transformers():
    results = load(MODEL, dtype="float32", temperature=0, batch_size=2, **SHARED).generate(PROMPTS)
    reference, tokenizer = load_reference(MODEL), AutoTokenizer.from_pretrained(MODEL)
    for prompt, result in zip(PROMPTS, results, strict=True):
        messages = [{"role": "user", "content": prompt}]
        tokens = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        logits = reference_logits(reference, tokens, result.token_ids)
        assert result.token_ids == logits.argmax(-1).tolist()
        assert result.logprobs == pytest.approx(reference_logprobs(logits, result.token_ids), abs=1e-3)
        assert result.text == tokenizer.decode(result.token_ids, skip_special_tokens=True)
    assert "Paris" in results[0].text


@pytest.mark.no_cover
@pytest.mark.parametrize("quant_type", ["", "weight_only_int8", "weight_only_int4"])
def test_exact_equals_plain(quant_type):
    each = [{"seed": 1}, {"temperature": 0}]
    plain = load(MODEL, quant_type=quant_type, **SHARED | {"num_threads": 1}).generate(PROMPTS, each)
    options = {"speculate_max_draft_token_num": 7, "batch_size": 2, "prefill_chunk_size": 19}
    predictor = load(MODEL, "inference_with_reference", "exact", quant_type=quant_type, **options, **SHARED)
    results = predictor.generate(PROMPTS, each)
    assert answers(results) == answers(plain)
    assert 0 < sum(r.stats.accepted for r in results) < sum(r.stats.drafted for r in results)


def test_a_correct_or_lightly_edited_reference_saves_steps():
    prompt = "Explain in a few sentences why the sky is blue."
    options = {"speculate_draft_policy": "fixed", "draft_memory": "none", "temperature": 0}
    predictor = load(MODEL, "auto", **options, **SHARED | {"max_length": 48, "num_threads": 1})
    (without,) = predictor.generate([prompt])
    words = without.text.split(" ")
    edited = [*words[:7], "really", "quite", *words[7:16], *words[18:27], "other", *words[28:]]
    for reference in (without.text, " ".join(edited)):
        (result,) = predictor.generate([prompt], reference=reference)
        assert answers([result]) == answers([without])
        assert without.stats.steps >= 1.7 * result.stats.steps


@pytest.mark.no_cover
@pytest.mark.parametrize(
    "model",
    [
        "openai-community/gpt2",
        pytest.param(
            "ibm-granite/granite-3.1-1b-a400m-instruct",
            marks=pytest.mark.skipif(
                not os.environ.get("LARGE_MODELS"), reason="it takes 11 GB; set LARGE_MODELS=1"
            ),
        ),
    ],
)
def test_other_families_give_the_greedy_answers_of_transformers_with_drafts(model):
    results = load(model, "auto", dtype="float32", temperature=0, batch_size=2, **SHARED).generate(PROMPTS)
    reference, tokenizer = load_reference(model), AutoTokenizer.from_pretrained(model)
    for prompt, result in zip(PROMPTS, results, strict=True):
        messages = [{"role": "user", "content": prompt}]
        chat = tokenizer.chat_template and tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        logits = reference_logits(reference, (chat or tokenizer(prompt))["input_ids"], result.token_ids)
        assert result.token_ids == logits.argmax(-1).tolist()
        assert result.logprobs == pytest.approx(reference_logprobs(logits, result.token_ids), abs=1e-3)
