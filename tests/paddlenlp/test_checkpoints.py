"""Our decoder on checkpoints that PaddleNLP saved."""

import json
import pickle

import numpy as np
import pytest

from predictor.cli.main import main
from predictor.evaluation.internals import engine_of, tokenizer_of
from tests.checkpoints.faults import refused
from tests.checkpoints.paddlenlp_files import change_config
from tests.paddlenlp.real import (
    PROMPT,
    build,
    our_logits,
    ours,
    random_tokens,
    save,
    their_greedy,
    their_logits,
)

FUSED = {"fuse_attention_qkv": True, "fuse_attention_ffn": True}
TIED = {"tie_word_embeddings": True}
SAFE, SHARDED, BF16 = {"safe_serialization": True}, {"max_shard_size": "60KB"}, {"dtype": "bfloat16"}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CASES = [
    ("Llama", {}, {}),
    ("Llama", FUSED, SHARDED | BF16),
    ("Llama", TIED | {"num_key_value_heads": 4, "fuse_attention_qkv": True}, SAFE | BF16),
    ("Llama", {"rope_scaling_type": "linear", "rope_scaling_factor": 4.0}, SAFE | SHARDED),
    ("Llama", {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 32}}, {"dtype": "float16"}),
    ("Llama", {"rope_scaling_type": "ntk", "rope_scaling_factor": 4.0}, {}),
    ("Mistral", {"rope_theta": 500.0}, SAFE),
    ("Mistral", TIED, BF16),
    ("Qwen2", {}, SHARDED),
    ("Qwen2", FUSED | TIED, SAFE | SHARDED | BF16),
    ("GPT", {"hidden_act": "gelu", "layer_norm_eps": 0.1, "tie_word_embeddings": False}, {}),
    ("GPT", FUSED | {"scale_qk_coeff": 2.0}, SAFE | SHARDED | BF16),
    ("GPT", {"normalize_before": False}, SAFE),
    ("Mixtral", TIED | {"rope_scaling_type": "linear", "rope_scaling_factor": 4.0}, {}),
    ("Mixtral", {"num_experts_per_tok": 3, "sliding_window": 64}, SAFE | SHARDED | BF16),
    ("Qwen2Moe", {}, SHARDED),
    ("Qwen2Moe", FUSED, SAFE | BF16),
]


@pytest.mark.parametrize(("family", "settings", "layout"), CASES)
def test_logits_and_greedy_tokens_equal_paddlenlp_s(tmp_path, family, settings, layout):
    model = build(family, **settings)
    folder = save(model, tmp_path, **layout)
    assert any(folder.glob("*.index.json")) == ("max_shard_size" in layout)
    assert engine_of(ours(folder)).runner.model.dtype == layout.get("dtype", "float32")
    predictor, tokens = ours(folder, dtype="float32"), random_tokens(40)
    assert "PaddleNLP" not in predictor.describe()
    np.testing.assert_allclose(our_logits(predictor, tokens), their_logits(model, tokens), atol=3e-4)
    expected = their_greedy(model, tokenizer_of(predictor).encode_prompt(PROMPT).token_ids, 12)
    assert len(set(expected)) > 3
    assert predictor.predict([PROMPT], return_tokens=True)[1] == [expected]


@pytest.mark.parametrize(
    ("settings", "name"),
    [({"alibi": True}, "alibi"), ({"rope_scaling_type": "dynamic_ntk", "rope_scaling_factor": 2.0}, "ntk")],
)
def test_other_maths_is_refused(tmp_path, settings, name):
    with refused(name):
        ours(save(build("Llama", **settings), tmp_path))


def rewrite_config(folder, change):
    (folder / "config.json").write_text(json.dumps(change(json.loads((folder / "config.json").read_text()))))


@pytest.mark.parametrize(("family", "context"), [("GPT", 512), ("Mixtral", 131072), ("Qwen2Moe", 8192)])
def test_absent_keys_mean_what_they_mean_to_paddlenlp(tmp_path, family, context):
    model, tokens = build(family, max_position_embeddings=context), random_tokens(20)
    usual = model.config_class().to_dict() | {"model_type": None}
    save(model, tmp_path)
    rewrite_config(
        tmp_path, lambda raw: {key: raw[key] for key in raw if raw[key] != usual.get(key)} | {"seq_length": 9}
    )
    assert "max_position_embeddings" not in (tmp_path / "config.json").read_text()
    predictor = ours(tmp_path)
    assert engine_of(predictor).runner.model.config.context_length == context
    np.testing.assert_allclose(our_logits(predictor, tokens), their_logits(model, tokens), atol=3e-4)


@pytest.mark.parametrize(
    "change",
    [
        lambda raw: raw | {"architectures": ["GPTLMHeadModel"], "n_layer": 2, "num_hidden_layers": 7},
        lambda raw: {"model_type": "gpt", "init_args": [raw]},
    ],
)
def test_gpt_s_older_configs_and_its_weights_without_an_output_layer(tmp_path, change):
    model, tokens = build("GPT"), random_tokens(20)
    save(model, tmp_path)
    model.gpt.save_pretrained(str(tmp_path))
    assert "decoder.norm.bias" in pickle.loads((tmp_path / "model_state.pdparams").read_bytes())
    rewrite_config(tmp_path, change)
    np.testing.assert_allclose(our_logits(ours(tmp_path), tokens), their_logits(model, tokens), atol=3e-4)
    change_config(tmp_path, hidden_activation="relu")
    with refused("sets hidden_activation to 'relu'"):
        ours(tmp_path)


def test_mixtral_s_window_is_heeded_where_paddlenlp_lacks_it(tmp_path):
    model, tokens = build("Mixtral", sliding_window=12), random_tokens(20)
    gaps = np.abs(our_logits(ours(save(model, tmp_path)), tokens) - their_logits(model, tokens)).max(1)
    assert gaps[:12].max() < 3e-4 < 0.01 < gaps[12:].min()


def test_a_run_that_paddlenlp_s_layers_began_in_float32_resumes_only_in_that(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    save(build("Mixtral"), tmp_path / "model", **BF16)
    (tmp_path / "in.jsonl").write_text('{"src": "the rain"}\n{"src": "you ran"}\n')
    flags = ["--model_name_or_path", "model", "--data_file", "in.jsonl", "--max_length", "6", "--seed", "1"]
    flags += ["--output_file", "out.jsonl", "--num_threads", "1"]
    assert main([*flags, "--dtype", "float32"]) == 0
    output, path = tmp_path / "out.jsonl", tmp_path / "out.jsonl.resume"
    whole, record = output.read_text(), json.loads(path.read_text())
    record["sources"]["dtype"] = None  # they took float32 unasked
    path.write_text(json.dumps(record))
    output.write_text(whole.splitlines(keepends=True)[0])
    assert main([*flags, "--resume"]) != 0
    assert "dtype was 'float32' and is now 'bfloat16'; change it back" in capfd.readouterr().err
    assert main([*flags, "--resume", "--dtype", "float32"]) == 0
    assert output.read_text() == whole
