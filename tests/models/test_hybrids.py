"""What is particular to the files of LFM2 and Qwen3.5: their layouts, their adapters and their MTP layer."""

import json
import re
import shutil

import gguf
import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file, save_file

from predictor.checkpoints.gguf.file import GgufFile
from predictor.model_loader.families import record
from predictor.model_loader.loading import open_checkpoint
from tests.checkpoints.faults import refused
from tests.gguf_model import (
    ARCHITECTURES,
    GGUF_NAMES,
    llama_cpp_logits,
    needs_llama_cpp,
    tiled,
    write_file,
    write_gguf,
)
from tests.models import logits
from tests.models.adapters import WEIGHTS, change_settings, load_with_peft, save_adapter, train
from tests.models.saved import SIZES
from tests.quantized.files import GPTQ, write_pair
from tests.reference import load_reference
from tests.tiny_model import RECURRENT, write_recurrent_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

HYBRIDS = ["LFM2", "Qwen3.5", "Qwen3.5-MoE"]
LINEAR = {
    "target_modules": r".*layers\.\d+\.(self_attn|linear_attn|conv|mlp|feed_forward)\.(\w*_proj\w*|w\d)"
}
JOINS = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def write_hybrid_adapter(path, adapter, base, change=lambda tensors: tensors):
    """As llama.cpp's converter does, it orders the rows of B and the columns of A as it does the weight's."""
    config, tensors = config_of(base), {}
    architecture = GGUF_NAMES.get(config["model_type"], config["model_type"])
    names = gguf.get_tensor_name_map(ARCHITECTURES[architecture], config["num_hidden_layers"])
    for key, value in load_file(adapter / WEIGHTS).items():
        module, _, half = key.removeprefix("base_model.model.").partition(".lora_")
        if "linear_attn" in module and half[0] == ("A" if "out_proj" in module else "B"):
            value = tiled(module, value, config)
        tensors[f"{names.get_name(module)}.weight.lora_{half[0].lower()}"] = value
    metadata = {"general.architecture": architecture, "general.type": "adapter", "adapter.type": "lora"}
    return write_file(path, metadata | {"adapter.lora.alpha": 6.0}, change(tensors))


def joined(tensors, ending=".weight"):
    """The joined tensors, and None for their parts."""
    changes = {}
    for layer in {name.split(".")[1] for name in tensors if "ssm_beta" in name}:
        for whole, parts in JOINS.items():
            names = [f"blk.{layer}.{part}{ending}" for part in parts]
            changes[f"blk.{layer}.{whole}{ending}"] = np.concatenate([tensors[name] for name in names])
            changes |= dict.fromkeys(names)
    return changes


def tensors_of(path):
    file = GgufFile(path)
    return {name: file.read(name) for name in file.names}


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize("name", HYBRIDS)
def test_either_kind_of_adapter_on_either_kind_of_base_gives_the_logits_of_peft(variant, tmp_path, name):
    base = variant(name)
    adapter = save_adapter(tmp_path / "peft", base, **LINEAR)
    expected = logits.theirs(load_with_peft(base, adapter))
    assert np.abs(expected - logits.ours(base)).max() > 0.1
    for model in (base, write_gguf(tmp_path / "base.gguf", base)):
        for lora in (adapter, write_hybrid_adapter(tmp_path / "adapter.gguf", adapter, base)):
            assert_close(logits.ours(model, lora), expected)


@needs_llama_cpp
@pytest.mark.parametrize("name", HYBRIDS)
def test_a_gguf_adapter_gives_the_logits_of_llama_cpp(variant, tmp_path, name):
    base = variant(name)
    adapter = save_adapter(tmp_path / "peft", base, **LINEAR)
    model = write_gguf(tmp_path / "base.gguf", base)
    lora = write_hybrid_adapter(tmp_path / "adapter.gguf", adapter, base)
    expected = llama_cpp_logits(model, logits.PROMPT.decode(), "--lora", lora)
    np.testing.assert_allclose(logits.ours(model, lora)[-1], expected, atol=1e-3)


def test_a_saved_module_replaces_the_bases_unless_the_file_orders_it_otherwise(variant, tmp_path):
    base = variant("Qwen3.5")
    adapter = save_adapter(tmp_path, base, target_modules=["in_proj_z"], modules_to_save=["conv1d"])
    tensors = load_file(base / "model.safetensors")
    tensors |= {
        k.removeprefix("base_model.model."): v for k, v in load_file(adapter / WEIGHTS).items() if "conv" in k
    }
    changed = shutil.copytree(base, tmp_path / "changed")
    save_file(tensors, changed / "model.safetensors")
    assert np.array_equal(
        logits.ours(base, adapter, lora_scale=0), logits.ours(changed, adapter, lora_scale=0)
    )
    assert np.abs(logits.ours(base, adapter, lora_scale=0) - logits.ours(base)).max() > 0.1
    with refused("whole .*conv1d.weight, which a GGUF file has in another order"):
        logits.ours(write_gguf(tmp_path / "base.gguf", base), adapter)


def test_joined_rows_are_read_apart_in_a_model_and_in_an_adapter(variant, tmp_path):
    base = variant("Qwen3.5")
    apart = write_gguf(tmp_path / "apart.gguf", base)
    changes = joined(tensors_of(apart))
    together = write_gguf(tmp_path / "joined.gguf", base, tensors=changes)
    assert np.array_equal(logits.ours(together), logits.ours(apart))
    with refused("hold the same weight"):
        logits.ours(
            write_gguf(
                tmp_path / "both.gguf", base, tensors={k: v for k, v in changes.items() if v is not None}
            )
        )

    def sharing_inputs(tensors):
        pairs = JOINS.values()
        return {
            name: tensors[next((name.replace(b, a) for a, b in pairs if b in name), name)]
            if name.endswith("_a")
            else own
            for name, own in tensors.items()
        }

    def joining(tensors):
        doubled = joined(sharing_inputs(tensors), ".weight.lora_a")
        downs = {name: own if own is None else own[:4] for name, own in doubled.items()}
        return tensors | downs | joined(tensors, ".weight.lora_b")

    adapter = save_adapter(tmp_path / "peft", base, **LINEAR)
    expected = logits.ours(apart, write_hybrid_adapter(tmp_path / "a.gguf", adapter, base, sharing_inputs))
    for model in (together, base):
        assert_close(
            logits.ours(model, write_hybrid_adapter(tmp_path / "b.gguf", adapter, base, joining)), expected
        )


def test_the_mtp_layer_of_a_gguf_file_has_transformers_names_and_no_part_in_the_logits(variant, tmp_path):
    base = variant("Qwen3.5")
    plain, original = write_gguf(tmp_path / "plain.gguf", base), load_file(base / "model.safetensors")
    added = {name.replace(".3.", ".4."): own for name, own in tensors_of(plain).items() if ".3." in name}
    expected = {k.replace("model.layers.3", "mtp.layers.0"): own for k, own in original.items() if ".3." in k}
    rng, names = np.random.default_rng(0), {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden"}
    for stored, name in (names | {"shared_head_norm": "norm", "eh_proj": "fc"}).items():
        weight = expected[f"mtp.{name}.weight"] = rng.random((64, 128) if name == "fc" else 64, np.float32)
        added[f"blk.4.nextn.{stored}.weight"] = weight + (name != "fc")
    metadata = {"qwen35.block_count": 5, "qwen35.nextn_predict_layers": 1}
    whole = write_gguf(tmp_path / "whole.gguf", base, metadata=metadata, tensors=added)
    assert np.array_equal(logits.ours(whole), logits.ours(plain))
    in_layers = dict.fromkeys(name for name in tensors_of(plain) if name.startswith("blk."))
    for path in (
        whole,
        write_gguf(tmp_path / "mtp.gguf", base, metadata=metadata, tensors=in_layers | added),
    ):
        checkpoint = open_checkpoint(str(path))
        assert (checkpoint.config["num_hidden_layers"], checkpoint.config["mtp_num_hidden_layers"]) == (4, 1)
        assert {name for name in checkpoint.weights if name.startswith("mtp.")} == expected.keys()
        for name, weight in expected.items():
            np.testing.assert_allclose(checkpoint.weights.read(name), weight, atol=1e-6)


def test_a_gguf_file_may_list_its_recurrent_layers(variant, tmp_path):
    base = variant("Qwen3.5, odd sizes", rope_scaling=None)
    metadata = {"qwen35.attention.recurrent_layers": [False, True, True]}
    path = write_gguf(tmp_path / "model.gguf", base, metadata=metadata)
    assert_close(logits.ours(path), logits.theirs(load_reference(base)))


@pytest.mark.parametrize("is_original", [True, False])
@pytest.mark.parametrize(("name", "wrapper"), [("Qwen3.5", "qwen3_5"), ("Qwen3.5-MoE", "qwen3_5_moe")])
def test_a_multimodal_checkpoint_and_its_adapter_run_as_transformers_runs_them(
    variant, tmp_path, name, wrapper, is_original
):
    text = variant(name)
    vision = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.AutoConfig.for_model(wrapper, text_config=config_of(text), vision_config=vision)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.model.language_model.load_state_dict(load_reference(text).model.state_dict())
    model.save_pretrained(
        whole := shutil.copytree(text, tmp_path / "whole"), save_original_format=is_original
    )
    assert_close(logits.ours(whole), logits.theirs(model))
    trained = train(model, **LINEAR)
    trained.save_pretrained(tmp_path / "adapter")
    assert_close(logits.ours(whole, tmp_path / "adapter"), logits.theirs(trained))


@pytest.mark.parametrize("outer", [{}, {"eos_token_id": 9}])
def test_a_multimodal_checkpoint_ends_at_its_text_model_s_token(variant, tmp_path, outer):
    folder = shutil.copytree(variant("Qwen3.5"), tmp_path / "whole")
    (folder / "generation_config.json").unlink()
    config = {"model_type": "qwen3_5", "text_config": config_of(folder) | {"eos_token_id": 7}, **outer}
    (folder / "config.json").write_text(json.dumps(config))
    theirs = transformers.GenerationConfig.from_model_config(transformers.AutoConfig.from_pretrained(folder))
    assert open_checkpoint(str(folder)).end_token_ids == {theirs.eos_token_id}


@pytest.mark.parametrize("name", HYBRIDS)
@pytest.mark.parametrize("kind", ["weight_only_int8", "Q8_0"])
def test_eight_bits_cost_about_what_rounding_the_weights_costs_transformers(variant, tmp_path, name, kind):
    sizes = {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32, "num_experts_per_tok": 5}
    base = variant(name, **sizes if "MoE" in name else {})  # rounding could change a choice of experts
    if kind == "Q8_0":
        ours = logits.ours(write_gguf(tmp_path / "model.gguf", base, kind))
    else:
        ours = logits.ours(base, quant_type=kind)
    reference, q8 = load_reference(base), gguf.GGMLQuantizationType.Q8_0
    exact = logits.theirs(reference)
    for weight in (own.detach().numpy() for own in reference.parameters()):
        if weight.ndim > 1 and weight.shape[-1] % 32 == 0:
            weight[:] = gguf.dequantize(gguf.quantize(weight, q8), q8)
    errors = [np.median(np.linalg.norm(rows - exact, axis=1)) for rows in (ours, logits.theirs(reference))]
    assert 0.5 < errors[0] / errors[1] < 2.5  # we round activations too


@pytest.mark.parametrize("family", RECURRENT)
def test_quantized_safetensors_agree_with_their_twin_in_floats(tmp_path, family):
    schemes = {r"proj(_qkv|_z)?|w\d": {"layout": "gptq", "order": 0}}  # as published, `a` and `b` stay floats
    folder, twin = write_pair(tmp_path, GPTQ, schemes, **RECURRENT[family], num_hidden_layers=3)
    expected = logits.ours(twin)
    assert np.array_equal(logits.ours(folder, dtype="float32"), expected)
    assert 0 < np.linalg.norm(logits.ours(folder) - expected) < 0.1 * np.linalg.norm(expected)


@pytest.mark.parametrize("family", RECURRENT)
def test_the_tests_own_tiny_models_mean_the_same_to_transformers(tmp_path, family):
    folder = write_recurrent_model(tmp_path, family)
    assert_close(logits.ours(folder), logits.theirs(load_reference(folder)))


def test_the_first_lfm2_configs_have_keys_of_their_own(variant, tmp_path):
    folder = shutil.copytree(variant("LFM2"), tmp_path / "model")
    older = {"block_ff_dim": 140, "intermediate_size": 999, "block_ffn_dim_multiplier": 0.9}
    change_settings(folder / "config.json", layer_types=None, full_attn_idxs=[1], tie_embedding=True, **older)
    assert_close(logits.ours(folder), logits.theirs(load_reference(folder)))


@pytest.mark.parametrize(
    ("family", "changes", "pattern"),
    [
        ("lfm2", {"layer_types": ["conv"] * 3}, "no attention layer"),
        ("lfm2", {"layer_types": None, "full_attn_idxs": []}, "no attention layer"),
        ("lfm2", {"layer_types": None, "full_attn_idxs": 2}, "full_attn_idxs"),
        ("lfm2", {"layer_types": ["conv", "sliding_attention", "full_attention"]}, "sliding_attention"),
        ("lfm2", {"hidden_size": 2**17, "head_dim": 16}, "hidden_size.*1 to 65536"),
        ("lfm2", {"conv_L_cache": 17}, "conv_L_cache.*2 to 16"),
        ("qwen3_5", {"layer_types": None}, "no attention layer"),
        ("qwen3_5", {"layer_types": ["conv", "full_attention", "conv"]}, "'conv'"),
        ("qwen3_5", {"linear_num_value_heads": 3}, "linear_num_value_heads.*multiple"),
        ("qwen3_5", {"linear_key_head_dim": 513}, "linear_key_head_dim"),
        ("qwen3_5", {"hidden_act": "gelu"}, "hidden_act"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
    ],
)
def test_a_config_that_we_would_run_wrongly_is_refused_by_name(family, changes, pattern):
    record(SIZES | RECURRENT[family])
    with refused(pattern):
        record(SIZES | RECURRENT[family] | changes)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("Qwen3.5", "prism.hadamard.block_size", 128),
        ("Qwen3.5", "qwen35.attention.indexer.top_k", 2048),
        ("Qwen3.5", "qwen35.nextn_predict_layers", 2),
        ("Qwen3.5", "qwen35.ssm.inner_size", 95),
        ("Qwen3.5", "qwen35.ssm.inner_size", 6 * 2**28),
        ("Qwen3.5", "qwen35.ssm.state_size", 2**30),
        ("Qwen3.5", "qwen35.attention.recurrent_layers", [True]),
        ("LFM2", "lfm2.attention.head_count_kv", [0, 2, 1]),
        ("LFM2", "lfm2.attention.head_count_kv", [[0], [2], [0]]),
        ("LFM2", "lfm2.attention.sliding_window", 8),
    ],
)
def test_such_a_gguf_file_is_too(variant, tmp_path, name, key, value):
    with refused(f"sets '{re.escape(key)}'"):
        logits.ours(write_gguf(tmp_path / "model.gguf", variant(name), metadata={key: value}))
