import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

from predictor import PredictorError, Verdict, Verifier
from predictor.model_loader import matrices
from tests.reference import load_reference, reference_logits, reference_logprobs
from tests.scripted import PROMPTS, Once, answers, load
from tests.tiny_model import write_tiny_model

ODD = {"hidden_size": 50, "intermediate_size": 77, "vocab_size": 301, "head_dim": 6}
VARIANTS = {
    "untied": {},
    "tied": {"tie_word_embeddings": True},
    "sharded bfloat16": {"shards": 3, "dtype": "bfloat16"},
    "one KV head, float16": {"num_key_value_heads": 1, "dtype": "float16"},
    "no grouping": {"num_key_value_heads": 4, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    "odd sizes": ODD | {"num_attention_heads": 5, "num_key_value_heads": 1},
}
GREEDY = {"temperature": 0, "min_length": 0, "ignore_eos": True}


@pytest.mark.parametrize("kernels", ["", "plain"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_greedy_answers_equal_those_of_transformers(tmp_path, monkeypatch, variant, kernels):
    monkeypatch.setenv("PREDICTOR_KERNELS", kernels)
    monkeypatch.setattr(matrices, "SLAB_WEIGHTS", 1)  # so that every matrix loads in several slabs
    model, prompts = write_tiny_model(tmp_path, **VARIANTS[variant]), PROMPTS[1:3]
    reference = load_reference(model)
    results = load(model, dtype="float32", batch_size=2, **GREEDY).generate(prompts)
    for prompt, result in zip(prompts, results, strict=True):
        logits = reference_logits(reference, prompt.encode(), result.token_ids)
        assert result.token_ids == logits.argmax(-1).tolist()
        assert result.logprobs == pytest.approx(reference_logprobs(logits, result.token_ids), abs=1e-4)


@pytest.mark.parametrize(
    ("storage", "most"),
    [
        ({"dtype": "float16"}, 0.005),
        ({"dtype": "bfloat16"}, 0.03),
        ({"quant_type": "weight_only_int8"}, 0.1),
        ({"quant_type": "weight_only_int4"}, 0.8),
    ],
    ids=str,
)
def test_each_storage_type_stays_near_float32(tmp_path, storage, most):
    model = write_tiny_model(tmp_path, **VARIANTS["odd sizes"])
    (result,) = load(model, **storage, **GREEDY).generate(PROMPTS[:1])
    logits = reference_logits(load_reference(model), PROMPTS[0].encode(), result.token_ids)
    error = np.abs(np.subtract(result.logprobs, reference_logprobs(logits, result.token_ids))).mean()
    assert most / 50 < error < most


@pytest.mark.parametrize(
    ("penalty", "temperature", "top_k", "min_p", "top_p"),
    [(1.0, 0.95, 0, 0, 0.7), (1.8, 1.5, 40, 0.1, 0.8), (0.7, 0.6, 5, 0, 1), (1.3, 3.0, 0, 0.02, 0.95)],
)
def test_draft_rows_equal_the_logits_processors(tiny_model, penalty, temperature, top_k, min_p, top_p):
    class Spy(Verifier):
        def verify(self, draft, rows, request):
            self.tokens, self.rows = [*request.tokens, *draft.tokens], [row.probabilities() for row in rows]
            return Verdict([], rows[0].drawn)

    spy, prompt = Spy(), PROMPTS[2]
    options = {"temperature": temperature, "top_k": top_k, "min_p": min_p, "top_p": top_p, "seed": 0}
    load(tiny_model, Once(b"xyzzy"), spy, repetition_penalty=penalty, **options).generate([prompt])
    processors = transformers.LogitsProcessorList(
        [  # in our order: transformers itself applies min_p after top_p
            transformers.RepetitionPenaltyLogitsProcessor(penalty),
            transformers.TemperatureLogitsWarper(temperature),
            transformers.TopKLogitsWarper(top_k or 260),
            transformers.MinPLogitsWarper(min_p),
            transformers.TopPLogitsWarper(top_p),
        ]
    )
    start = len(prompt) + 1
    logits = reference_logits(load_reference(tiny_model), spy.tokens[:start], [*spy.tokens[start:], 0])
    assert len(spy.rows) == 6
    for i, row in enumerate(spy.rows):
        expected = processors(torch.tensor([spy.tokens[: start + i]]), logits[[i]]).softmax(-1)[0]
        np.testing.assert_allclose(row, expected.numpy(), rtol=1e-3)


def test_presence_and_frequency_count_the_answer_alone(tiny_model):
    options = {"presence_penalty": -3, "frequency_penalty": 0.7, "max_length": 40}
    (result,) = load(tiny_model, **options, **GREEDY).generate(PROMPTS[2:3])
    logits = reference_logits(load_reference(tiny_model), PROMPTS[2].encode(), result.token_ids).numpy()
    for i, token in enumerate(result.token_ids):
        uses = np.bincount(np.array(result.token_ids[:i], int), minlength=260)
        assert token == np.argmax(logits[i] + 3 * (uses > 0) - 0.7 * uses)


def edit_weights(model, edit):
    tensors = load_file(model / "model.safetensors")
    edit(tensors)
    save_file(tensors, model / "model.safetensors", metadata={"format": "pt"})


def test_a_tied_table_may_be_stored_as_the_output_layer(tmp_path):
    model = write_tiny_model(tmp_path, tie_word_embeddings=True)
    expected = answers(load(model, **GREEDY).generate(["a"]))
    edit_weights(model, lambda t: t.update({"lm_head.weight": t.pop("model.embed_tokens.weight")}))
    assert answers(load(model, **GREEDY).generate(["a"])) == expected


def test_the_parts_of_a_matrix_may_differ_in_type(tmp_path):
    model, name = write_tiny_model(tmp_path, dtype="float16"), "model.layers.0.self_attn.k_proj.weight"
    expected = answers(load(model, **GREEDY).generate(["abc"]))
    edit_weights(model, lambda t: t.update({name: t[name].astype(np.float32)}))
    assert answers(load(model, **GREEDY).generate(["abc"])) == expected


@pytest.mark.parametrize(
    "storage", [{}, {"dtype": "bfloat16"}, {"dtype": "float16"}, {"quant_type": "weight_only_int8"}], ids=str
)
@pytest.mark.parametrize("name", ["mlp.up_proj", "self_attn.k_proj", "input_layernorm"])
def test_damaged_weights_are_reported(tmp_path, storage, name):
    model = write_tiny_model(tmp_path)
    edit_weights(model, lambda t: t[f"model.layers.0.{name}.weight"].put(3, np.nan))
    with pytest.raises(PredictorError, match="damaged"):
        load(model, **storage).predict(["abc"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"intermediate_size": 128}, r"gate_proj.*\[160, 64\].*\[128, 64\]"),
        ({"hidden_size": 32}, r"embed_tokens.*\[260, 64\].*\[260, 32\]"),
        ({"num_key_value_heads": 4}, "k_proj"),
        ({"vocab_size": 300}, "embed_tokens.*300"),
        ({"num_hidden_layers": 3}, r"layers\.2"),
    ],
)
def test_weights_that_do_not_match_the_config_are_named(tmp_path, change, message):
    path = write_tiny_model(tmp_path) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(PredictorError, match=message):
        load(tmp_path)


def test_a_model_too_big_for_memory_is_refused_and_the_mend_works(tiny_model, monkeypatch):
    monkeypatch.setattr("predictor.ops.machine.free_memory", lambda: 200_000)
    with pytest.raises(PredictorError, match=r"needs .* GB.*quant_type"):
        load(tiny_model)
    assert load(tiny_model, quant_type="weight_only_int8").generate(["a"])[0].token_ids
