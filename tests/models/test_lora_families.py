"""Adapters on every family, and each form that one for experts takes."""

import functools
import json
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

from tests.checkpoints.faults import refused
from tests.gguf_model import GGUF_NAMES, needs_llama_cpp, run_llama_cpp, write_file, write_gguf
from tests.models.adapters import (
    CONFIG,
    WEIGHTS,
    change_settings,
    load_with_peft,
    random_halves,
    save_adapter,
    train,
    write_adapter,
    write_halves,
)
from tests.models.logits import PROMPT, ours, theirs
from tests.models.test_families import FIRSTS, MODELS
from tests.reference import load_reference

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

STACKS = ["experts.gate_up_proj", "experts.down_proj"]
ON_EXPERTS = {"target_modules": [], "target_parameters": STACKS}


@pytest.fixture(scope="module")
def on_experts(variant, tmp_path_factory):
    return functools.cache(
        lambda name: save_adapter(tmp_path_factory.mktemp("experts"), variant(name), **ON_EXPERTS)
    )


def require_logits_of_peft(base, adapter):
    reference = load_with_peft(base, adapter)
    np.testing.assert_allclose(ours(base, adapter), expected := theirs(reference), atol=3e-4)
    assert np.abs(ours(base) - expected).max() > 0.05
    return expected


def every_matrix(model):
    """Settings for an adapter on all of them."""
    kinds = (torch.nn.Linear, torch.nn.Embedding, transformers.Conv1D)
    modules = {name.rpartition(".")[2] for name, own in model.named_modules() if isinstance(own, kinds)}
    names = (name for name, _ in model.named_parameters())
    others = (re.search(r"experts\.\w+_proj$|(?<=\.)(gate|router)\.weight", name) for name in names)
    return {"target_modules": sorted(modules), "target_parameters": sorted({own[0] for own in others if own})}


@pytest.mark.parametrize("name", FIRSTS)
def test_an_adapter_on_every_matrix_gives_the_logits_of_peft(variant, tmp_path, name):
    base, model = variant(name), load_reference(variant(name))
    taps = sum(isinstance(own, torch.nn.Conv1d) for own in model.modules())  # which are no matrices
    without, matrices = theirs(model), sum(own.ndim > 1 and len(own) > 1 for own in model.parameters()) - taps
    adapted = train(model, **every_matrix(model))
    adapted.save_pretrained(tmp_path)
    assert sum("_A" in key for key in load_file(tmp_path / WEIGHTS)) >= matrices
    expected = theirs(adapted)
    np.testing.assert_allclose(ours(base, tmp_path), expected, atol=3e-4)
    np.testing.assert_allclose(ours(base, tmp_path, lora_scale=0), without, atol=3e-4)
    # The median, since rounding may send a row to another expert.
    error = np.median(np.abs(ours(base, tmp_path, quant_type="weight_only_int8") - expected))
    assert error < 0.15 * np.median(np.abs(expected - without))


@pytest.mark.no_cover
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("GPT-2", {"target_modules": ["c_attn"], "modules_to_save": ["c_fc", "wte"]}),
        ("GPT-2", {"target_modules": ["wte"], "target_parameters": ["attn.c_proj.weight"]}),
        ("Mixtral", {"target_modules": "all-linear", "use_rslora": True}),
        ("Granite MoE", ON_EXPERTS | {"target_parameters": ["down_proj"]}),
        ("Qwen3-MoE, some dense", ON_EXPERTS | {"target_parameters": ["gate_up_proj"], "r": 20}),
        ("Qwen2-MoE, some dense", {"target_modules": ["shared_expert.up_proj", "shared_expert_gate"]}),
        ("Qwen3-MoE", {"target_modules": ["gate"], "rank_pattern": {"1.mlp.gate.weight": 2}}),
        ("ERNIE 4.5 MoE", ON_EXPERTS | {"modules_to_save": ["gate"], "alpha_pattern": {"down_proj": 1}}),
    ],
    ids=str,
)
def test_other_targets_give_the_logits_of_peft(variant, tmp_path, name, settings):
    require_logits_of_peft(variant(name), save_adapter(tmp_path, variant(name), **settings))


def test_experts_with_scale_0_on_a_quantized_base_keep_every_bit(variant, on_experts):
    base, int4 = variant("Mixtral"), {"quant_type": "weight_only_int4"}
    assert np.array_equal(ours(base, on_experts("Mixtral"), lora_scale=0, **int4), ours(base, **int4))
    assert not np.array_equal(ours(base, on_experts("Mixtral"), **int4), ours(base, **int4))


@pytest.mark.parametrize(
    ("name", "targets"),
    [("Mixtral", ["w1", "w2", "w3", "gate"]), ("Qwen3-MoE", ["gate_proj", "up_proj", "down_proj"])],
)
def test_an_adapter_on_each_expert_s_own_modules(variant, tmp_path, name, targets):
    halves = random_halves(variant(name), rf"\.({'|'.join(targets)})\.weight")
    require_logits_of_peft(variant(name), write_halves(tmp_path, halves, target_modules=targets))


def test_an_adapter_on_some_experts_equals_its_sum_with_their_weights(variant, tmp_path):
    halves = list(random_halves(variant("ERNIE 4.5 MoE"), r"experts\.(\d*[05]\.up|\d*[13]\.down)_proj"))
    merged = shutil.copytree(variant("ERNIE 4.5 MoE"), tmp_path / "merged")
    weights = load_file(merged / "model.safetensors")
    weights |= {f"{name}.weight": weights[f"{name}.weight"] + 1.5 * up @ down for name, down, up in halves}
    save_file(weights, merged / "model.safetensors", metadata={"format": "pt"})
    adapter = write_halves(tmp_path / "adapter", halves, target_modules=".*experts.*")
    np.testing.assert_allclose(
        ours(variant("ERNIE 4.5 MoE"), adapter), expected := theirs(load_reference(merged)), atol=3e-4
    )
    assert np.abs(ours(variant("ERNIE 4.5 MoE")) - expected).max() > 0.05


def as_peft_0_18(tensors, experts):
    """It took a stack for [experts, inputs, outputs], so each half has the other's place."""
    old = {}
    for key in (key for key in tensors if "lora_A" in key):
        down, up = tensors[key], tensors[other := key.replace("lora_A", "lora_B")]
        old[key] = up.reshape(len(up), -1, experts).transpose(2, 1, 0).reshape(-1, len(up))
        old[other] = down.reshape(experts, -1, down.shape[1]).transpose(2, 1, 0).reshape(down.shape[1], -1)
    return {key: np.ascontiguousarray(value) for key, value in old.items()}


@pytest.mark.parametrize(
    ("targets", "version"), [(STACKS[:1], "0.19.0"), (STACKS[:1], None), (STACKS, "0.22.0")]
)
def test_the_older_layout_is_told_by_its_shapes_or_else_by_its_version(variant, tmp_path, targets, version):
    base = variant("Granite MoE", intermediate_size=32)  # which makes gate_up_proj square
    expected = require_logits_of_peft(
        base, save_adapter(tmp_path, base, **ON_EXPERTS | {"target_parameters": targets})
    )
    save_file(as_peft_0_18(load_file(tmp_path / WEIGHTS), 5), tmp_path / WEIGHTS)
    change_settings(tmp_path / CONFIG, peft_version=version)
    np.testing.assert_allclose(ours(base, tmp_path), expected, atol=3e-4)


def test_granite_s_stacks_under_their_stored_names(variant, on_experts, tmp_path):
    tensors = {
        key.replace("experts.base_layer", "input_linear").replace("experts", "output_linear"): value
        for key, value in load_file(on_experts("Granite MoE") / WEIGHTS).items()
    }
    write_adapter(tmp_path, tensors, target_parameters=["input_linear.weight", "output_linear.weight"])
    assert np.array_equal(
        ours(variant("Granite MoE"), tmp_path), ours(variant("Granite MoE"), on_experts("Granite MoE"))
    )


@pytest.mark.parametrize(
    ("name", "changes", "pattern"),
    [
        ("Qwen3-MoE", {"moe_intermediate_size": 48}, r"another base.*experts.*fit no experts"),
        ("Qwen3-MoE", {"num_local_experts": 3}, "another base.*fit no experts"),
        ("Qwen3-MoE", {"num_local_experts": 10}, "rank 2, but its settings say 4"),
        ("Qwen3-MoE, some dense", {}, r"another base.*layers\.0.*fit no experts"),
        ("Qwen3-MoE", {"num_hidden_layers": 4}, "another base.*3 layers, and the model has 4"),
    ],
)
def test_an_adapter_for_other_experts_is_refused(variant, on_experts, no_loading, name, changes, pattern):
    with refused(pattern):
        ours(variant(name, **changes), on_experts("Qwen3-MoE"))


def test_a_module_under_two_names_is_refused(variant, tmp_path, no_loading):
    ((name, *both),) = random_halves(variant("Mixtral"), r"layers\.0\..*experts\.0\.w1")
    write_halves(tmp_path, [(name, *both), (name.replace("w1", "gate_proj"), *both)], target_modules=".*")
    with refused("damaged.*experts.0.gate_proj under two names"):
        ours(variant("Mixtral"), tmp_path)


def test_an_adapter_that_was_trained_on_gemma_3_with_its_vision_tower(variant, tmp_path):
    text, whole, adapter = variant("Gemma 3, layer_types"), tmp_path / "whole", tmp_path / "adapter"
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        "gemma3", text_config=json.loads((text / "config.json").read_text()), vision_config=vision
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.model.language_model.load_state_dict(load_reference(text).model.state_dict())
    model.save_pretrained(shutil.copytree(text, whole))
    targets = ["q_proj", "down_proj", "embed_tokens", "patch_embedding"]
    adapted = train(model, target_modules=targets, modules_to_save=["multi_modal_projector"])
    adapted.save_pretrained(adapter)
    assert "Gemma3ForConditionalGeneration" in (adapter / CONFIG).read_text()
    for base in (whole, text):
        np.testing.assert_allclose(ours(base, adapter), theirs(adapted), atol=3e-4)
    with refused("trained on Gemma3ForConditionalGeneration, and the model is Gemma2"):
        ours(variant("Gemma 2"), adapter)
    tensors = load_file(adapter / WEIGHTS)
    save_file({key: tensors[key] for key in tensors if "vision_tower" in key}, adapter / WEIGHTS)
    with refused("no LoRA matrices for the text model"):
        ours(whole, adapter)


def write_gguf_adapter(path, kind, shapes):
    """Random, on these of each layer's tensors."""
    rng, tensors = np.random.default_rng(0), {}
    for layer in (1, 2):
        for name, (*stack, outputs, inputs) in shapes.items():
            for half, shape in ("a", (*stack, 4, inputs)), ("b", (*stack, outputs, 4)):
                tensors[f"blk.{layer}.{name}.weight.lora_{half}"] = rng.normal(0, 0.1, shape).astype(
                    np.float32
                )
    metadata = {"general.architecture": GGUF_NAMES.get(kind, kind), "general.type": "adapter"}
    return write_file(path, metadata | {"adapter.type": "lora", "adapter.lora.alpha": 6.0}, tensors)


def gguf_experts(count, inner):
    return {
        "ffn_gate_exps": (count, inner, 64),
        "ffn_up_exps": (count, inner, 64),
        "ffn_down_exps": (count, 64, inner),
    }


@needs_llama_cpp
@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("Mixtral", gguf_experts(5, 96) | {"ffn_gate_inp": (5, 64), "attn_k": (32, 64)}),
        ("ERNIE 4.5 MoE", gguf_experts(5, 40) | {"ffn_up_shexp": (80, 64), "attn_q": (64, 64)}),
        ("Phi-4-mini", {"attn_qkv": (128, 64), "ffn_up": (192, 64)}),
    ],
)
def test_a_gguf_adapter_gives_the_logits_of_llama_cpp(variant, tmp_path, name, shapes):
    base = write_gguf(tmp_path / "base.gguf", variant(name))
    adapter = write_gguf_adapter(tmp_path / "adapter.gguf", MODELS[name][0], shapes)
    flags = ["-t", 1, "-c", 256, "-fa", "off", "-ctk", "f32", "-ctv", "f32", "--no-warmup", "--save-logits"]
    run_llama_cpp(
        "debug", "-m", base, "--lora", adapter, "-p", PROMPT.decode(), *flags, "--logits-output-dir", tmp_path
    )
    expected = np.fromfile(tmp_path / "llamacpp-base.bin", np.float32)
    for model in (base, variant(name)):
        np.testing.assert_allclose(ours(model, adapter)[-1], expected, atol=1e-3)
    assert np.abs(ours(base)[-1] - expected).max() > 0.05


@pytest.mark.parametrize(
    ("shapes", "pattern"),
    [
        (gguf_experts(4, 96), "another base.*4 experts, and the model's has 5"),
        (gguf_experts(5, 88), r"another base.*\[88, 64\]"),
        ({"ffn_up_exps": (96, 64)}, r"damaged.*\[4, 64\] and \[96, 4\]"),
        ({"ffn_gate_up_exps": (5, 193, 64)}, "damaged.*odd number"),
        ({"attn_q": (5, 64, 64)}, r"damaged.*\[5, 4, 64\]"),
    ],
)
def test_a_gguf_adapter_with_other_stacks_is_refused(variant, tmp_path, no_loading, shapes, pattern):
    with refused(pattern):
        ours(variant("Mixtral"), write_gguf_adapter(tmp_path / "adapter.gguf", "mixtral", shapes))
