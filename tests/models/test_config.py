import copy
import json

import numpy as np
import pytest

from predictor.models.config import parse_config
from tests.checkpoints.faults import refused

BASE = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 100,
    "hidden_size": 512,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"rope_theta": 100000, "rope_scaling": None, "head_dim": 80, "num_key_value_heads": 2},
        {"tie_word_embeddings": True, "rms_norm_eps": 1e-5, "max_position_embeddings": 77},
        {"rope_scaling": {"type": "linear", "factor": 2.5}},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
        {"rope_parameters": {**LLAMA3, "rope_theta": 5e5}},
        {
            "rope_theta": 5e5,
            "max_position_embeddings": 131072,
            "rope_scaling": {**LLAMA3, "factor": 32.0, "original_max_position_embeddings": 8192},
        },
    ],
)
def test_a_config_means_what_it_means_to_transformers(settings):
    from transformers import LlamaConfig
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    theirs = LlamaConfig.from_dict(copy.deepcopy(BASE | settings))
    ours = parse_config(BASE | settings)
    assert parse_config(json.loads(theirs.to_json_string())) == ours
    assert ours.family.name == "Llama"
    assert (ours.vocab_size, ours.hidden_size, ours.intermediate_size) == (100, 512, 96)
    assert (ours.num_layers, ours.num_heads) == (3, 4)
    assert (ours.num_kv_heads, ours.head_dim) == (theirs.num_key_value_heads, theirs.head_dim)
    assert (ours.norm_eps, ours.context_length) == (theirs.rms_norm_eps, theirs.max_position_embeddings)
    assert ours.tied_embeddings == theirs.tie_word_embeddings
    assert ours.rotary_frequencies().dtype == np.float32
    # torch's float32 power is not correctly rounded, so the last bit may differ.
    expected = LlamaRotaryEmbedding(theirs).inv_freq.numpy()
    np.testing.assert_allclose(ours.rotary_frequencies(), expected, rtol=5e-7)


@pytest.mark.parametrize(
    "settings",
    [
        {"architectures": None},
        {"architectures": ["LLaMAForCausalLM"], "model_type": None},
        {"attention_bias": False, "hidden_act": "silu", "pretraining_tp": 2, "attention_dropout": 0.1},
        {"sliding_window": 4096},
        {"sliding_window": 8, "use_sliding_window": False},
        {"hidden_size": 512.0, "num_key_value_heads": None, "head_dim": None},
    ],
)
def test_settings_that_leave_the_maths_alone_are_accepted(settings):
    assert parse_config(BASE | settings) == parse_config(BASE)


@pytest.mark.parametrize(
    ("settings", "pattern"),
    [
        ({"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2"}, "GPT2LMHeadModel.*Llama"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"model_type": "granite"}, "granite"),
        ({"architectures": None, "model_type": None}, "neither model_type nor architectures"),
        ({"rope_scaling": {"type": "yarn", "factor": 2}}, "yarn"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "dynamic"),
        ({"rope_parameters": {"full_attention": {}}}, "by layer type"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "linear"}}, "factor in config.json is missing"),
        ({"rope_scaling": {**LLAMA3, "high_freq_factor": 1}}, "high_freq_factor"),
    ],
)
def test_other_architectures_and_rotary_kinds_are_refused(settings, pattern):
    with refused(pattern):
        parse_config(BASE | settings)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attention_bias", True),
        ("mlp_bias", True),
        ("hidden_act", "gelu"),
        ("partial_rotary_factor", 0.5),
        ("rope_interleaved", True),
        ("alibi", True),
        ("sliding_window", 128),
        ("quantization_config", {"quant_method": "gptq"}),
        ("vocab_size", None),
        ("vocab_size", "100"),
        ("num_hidden_layers", 0),
        ("num_hidden_layers", 10**9),
        ("num_attention_heads", True),
        ("num_key_value_heads", 3),
        ("hidden_size", 510),
        ("head_dim", 7),
        ("rms_norm_eps", float("nan")),
        ("rope_theta", -1),
        ("rope_scaling", "linear"),
        ("tie_word_embeddings", "false"),
    ],
)
def test_a_setting_that_we_lack_or_that_is_nonsense_is_refused_by_name(key, value):
    with refused(key):
        parse_config(BASE | {key: value})
