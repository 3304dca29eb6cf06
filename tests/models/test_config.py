import copy
import json

import numpy as np
import pytest

from predictor.model_loader.families import all_families, is_known
from tests.checkpoints.faults import refused
from tests.models.recorded import rope_frequencies, summary_of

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


def of(model_type):
    return {"architectures": None, "model_type": model_type, "hidden_size": 512, "num_attention_heads": 64}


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
    ours = summary_of(BASE | settings)
    assert summary_of(json.loads(theirs.to_json_string())) == ours
    assert ours.family == "Llama"
    assert (ours.vocab_size, ours.hidden_size, ours.intermediate_size) == (100, 512, 96)
    assert (ours.num_layers, ours.num_heads) == (3, 4)
    assert (ours.num_kv_heads, ours.head_dim) == (theirs.num_key_value_heads, theirs.head_dim)
    reach = theirs.rope_parameters["factor"] if ours.rope.kind == "linear" else 1
    assert (ours.norm_eps, ours.context_length) == (
        theirs.rms_norm_eps,
        theirs.max_position_embeddings * reach,
    )
    assert ours.tied_embeddings == theirs.tie_word_embeddings
    # torch's float32 power is not correctly rounded, so the last bit may differ.
    expected = LlamaRotaryEmbedding(theirs).inv_freq.numpy()
    np.testing.assert_allclose(rope_frequencies(ours), expected, rtol=5e-7)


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
    assert summary_of(BASE | settings) == summary_of(BASE)


@pytest.mark.parametrize(
    ("settings", "pattern"),
    [
        ({"architectures": ["MambaForCausalLM"], "model_type": "mamba"}, "MambaForCausalLM.*Llama"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"model_type": "granite"}, "granite"),
        ({"architectures": None, "model_type": None}, "neither model_type nor architectures"),
        ({"rope_scaling": {"type": "longrope", "short_factor": [1] * 64}}, "long_factor.*64 numbers"),
        (of("mixtral") | {"num_experts_per_tok": 9}, "num_experts_per_tok.*from 1 to 8"),
        (of("qwen2_moe") | {"mlp_only_layers": 1}, "mlp_only_layers"),
        (of("gpt2") | {"head_dim": 16}, "head_dim.*hidden_size over"),
        (of("smollm3") | {"no_rope_layers": [1]}, "no_rope_layers"),
        (of("phi3") | {"partial_rotary_factor": 0.4}, "partial_rotary_factor"),
        (of("gemma2") | {"hidden_activation": "relu"}, "hidden_activation"),
        (of("gemma3_text") | {"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        (of("gemma3_text") | {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"rope_scaling_type": "dynamic_ntk"}, "dynamic_ntk.*rope_scaling_type"),
        ({"rope_parameters": {"rope_type": ["linear"]}}, "RoPE type"),
        ({"rope_parameters": {"mrope_section": [16, 24, 24]}}, "mrope_section"),
        ({"rope_parameters": {"rope_type": "divisors", "divisors": [1.0]}}, "divisors.*64 numbers"),
        ({"rope_parameters": {"rope_type": "divisors", "divisors": [0.0] * 64}}, "divisors.*positive"),
        (of("mistral") | {"attention_bias": True}, "attention_bias"),
        (of("qwen2") | {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        (of("qwen2") | {"layer_types": ["full_attention"]}, "layer_types.*3 types"),
        (of("qwen2") | {"layer_types": ["linear_attention"] * 3}, "linear_attention"),
        (of("qwen2") | {"layer_types": ["sliding_attention"] * 3}, "no sliding_window"),
        (of("mistral") | {"sliding_window": -4}, "sliding_window"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "dynamic"),
        ({"rope_parameters": {"full_attention": {}}}, "by layer type"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "linear"}}, "factor in config.json is missing"),
        ({"rope_scaling": {**LLAMA3, "high_freq_factor": 1}}, "high_freq_factor"),
    ],
)
def test_other_architectures_and_rotary_kinds_are_refused(settings, pattern):
    with refused(pattern):
        summary_of(BASE | settings)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attention_bias", "yes"),
        ("mlp_bias", 2),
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
        summary_of(BASE | {key: value})


def as_transformers_reads(raw):
    import transformers

    return transformers.AutoConfig.for_model(**copy.deepcopy(raw))


@pytest.mark.parametrize("family", all_families(), ids=lambda family: family.name)
@pytest.mark.parametrize(
    "settings",
    [{}, {"use_sliding_window": True}, {"sliding_window": None}],
    ids=str,
)
def test_absent_keys_mean_what_they_mean_to_transformers(family, settings):
    raw = BASE | of(family.model_type) | {"num_hidden_layers": 30} | settings
    theirs = as_transformers_reads(raw)
    if "sliding_attention" in (getattr(theirs, "layer_types", None) or ()) and not theirs.sliding_window:
        with refused("no sliding_window is in use"):  # nor can transformers run it
            summary_of(json.loads(theirs.to_json_string()))
        return
    keys = ("rms_norm_eps", "norm_eps", "layer_norm_epsilon")
    ours, epsilon = summary_of(raw), next(getattr(theirs, key) for key in keys if hasattr(theirs, key))
    assert ours.num_kv_heads == getattr(theirs, "num_key_value_heads", 64)
    assert ours.head_dim == (getattr(theirs, "head_dim", None) or 8)
    assert (ours.norm_eps, ours.context_length) == (epsilon, theirs.max_position_embeddings)
    window = getattr(theirs, "sliding_window", None) or 0
    types = [own for own in getattr(theirs, "layer_types", ["sliding_attention"] * 30) if "linear" not in own]
    assert ours.windows == tuple(window if kind == "sliding_attention" else 0 for kind in types)
    assert summary_of(json.loads(theirs.to_json_string())) == ours


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"attention_factor": 1.3, "truncate": False},
        {"mscale": 0.7, "mscale_all_dim": 1.1, "beta_fast": 16, "beta_slow": 2},
    ],
    ids=str,
)
def test_yarn_equals_that_of_transformers(settings):
    from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding

    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768, **settings}
    raw = BASE | of("qwen3") | {"rope_theta": 1e6, "rope_scaling": yarn}
    ours, theirs = summary_of(raw), Qwen3RotaryEmbedding(as_transformers_reads(raw))
    np.testing.assert_allclose(rope_frequencies(ours), theirs.inv_freq.numpy(), rtol=1e-6)
    assert ours.rope.magnitude == pytest.approx(theirs.attention_scaling)
    assert ours.context_length == 131072


@pytest.mark.parametrize("kind", ["longrope", "su"])
def test_longrope_equals_that_of_transformers(kind):
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    lists = {"short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 8.0, 32.0]}
    raw = BASE | of("phi3") | {"partial_rotary_factor": 0.75, "max_position_embeddings": 131072}
    raw |= {"rope_scaling": {"type": kind, **lists}}
    ours, theirs = summary_of(raw).rope, as_transformers_reads(raw)
    for own, length in (
        (ours.frequencies, ours.short_length),
        (ours.long_frequencies, ours.short_length + 1),
    ):
        expected, magnitude = ROPE_INIT_FUNCTIONS["longrope"](theirs, seq_len=length)
        np.testing.assert_allclose([*own, ours.magnitude], [*expected, 0, magnitude], rtol=1e-6)


def test_gemma3_as_transformers_4_wrote_it_keeps_its_context():
    old = {
        "rope_theta": 2e6,
        "rope_local_base_freq": 3e4,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    }
    raw = BASE | of("gemma3_text") | old | {"sliding_window_pattern": 2}
    assert summary_of(raw) == summary_of(json.loads(as_transformers_reads(raw).to_json_string()))
    assert (summary_of(raw).context_length, summary_of(raw).windows) == (131072, (4096, 0, 4096))


def frequencies(**settings):
    return rope_frequencies(summary_of(BASE | settings))


def test_rotary_divisors_stand_for_llama3_scaling():
    scaled = frequencies(rope_scaling=LLAMA3)
    divisors = {"rope_type": "divisors", "divisors": (frequencies() / scaled).tolist()}
    np.testing.assert_allclose(frequencies(rope_parameters=divisors), scaled, rtol=3e-7)


def test_the_keys_of_paddlenlp():
    linear = frequencies(rope_scaling_type="linear", rope_scaling_factor=4.0)
    np.testing.assert_array_equal(linear, frequencies() / 4)
    ntk = frequencies(rope_scaling_type="ntk", rope_scaling_factor=4.0)
    np.testing.assert_allclose(ntk, frequencies(rope_theta=1e4 * 4 ** (128 / 126)), rtol=1e-6)
    assert summary_of(BASE | {"seq_length": 99}).context_length == 99
    assert summary_of(BASE | {"seq_length": 99, "max_position_embeddings": 300}).context_length == 300
    idle = {
        "rope_scaling_type": None,
        "rope_scaling_factor": 1.0,
        "fuse_attention_qkv": True,
        "dtype": "float16",
    }
    assert summary_of(BASE | idle) == summary_of(BASE)


def test_a_family_is_known_whatever_its_settings():
    assert is_known(BASE | {"hidden_act": "gelu"})
    assert is_known({"architectures": ["Qwen3ForCausalLM"]})
    assert not is_known({"model_type": "mamba", "architectures": ["MambaForCausalLM"]})
    assert not is_known({"model_type": "qwen2", "architectures": ["LlamaForCausalLM"]})
    assert not is_known({})


@pytest.mark.parametrize("repository", ["", "OpenGVLab/SDLM-3B-D4--"])
def test_sdlm_is_qwen2_whatever_its_class_is_called(repository):
    def renamed(module, model_type="qwen2"):
        auto_map = {"AutoModelForCausalLM": f"{repository}{module}.Own"}
        return BASE | of(model_type) | {"architectures": ["Own"], "auto_map": auto_map}

    assert summary_of(renamed("modeling_sdlm")) == summary_of(BASE | of("qwen2"))
    assert not is_known(renamed("modeling_other"))
    assert not is_known(renamed("modeling_sdlm", "llama"))


@pytest.mark.parametrize(
    "saved", [{"rope_type": "default"}, {}, {"rope_type": "linear", "factor": 3.0}, LLAMA3]
)
@pytest.mark.parametrize(
    "added",
    [
        {"type": "linear", "factor": 2.0},
        {"rope_type": "linear", "factor": 2.0, "rope_theta": 7e4},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024},
        LLAMA3 | {"factor": 32.0},
    ],
)
def test_rope_scaling_that_is_added_keeps_the_saved_theta(saved, added):
    """transformers drops that theta, so it gets it under its older key."""
    from transformers import Qwen3Config
    from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding

    base = BASE | of("qwen3") | {"num_key_value_heads": 4, "rope_scaling": added}
    theirs = Qwen3RotaryEmbedding(Qwen3Config.from_dict(copy.deepcopy(base | {"rope_theta": 1e6})))
    ours = summary_of(base | {"rope_parameters": saved | {"rope_theta": 1e6}})
    np.testing.assert_allclose(rope_frequencies(ours), theirs.inv_freq.numpy(), rtol=1e-6)


@pytest.mark.parametrize(
    ("settings", "context"),
    [
        ({"rope_scaling": {"type": "linear", "factor": 2}}, 200),
        ({"rope_scaling": {"type": "linear", "factor": 2, "original_max_position_embeddings": 50}}, 100),
        ({"rope_scaling_type": "ntk", "rope_scaling_factor": 3}, 300),
        ({"rope_scaling": LLAMA3}, 100),
    ],
)
def test_scaling_extends_the_context(settings, context):
    assert summary_of(BASE | {"max_position_embeddings": 100} | settings).context_length == context
