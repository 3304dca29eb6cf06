"""GGUF files for tests, written by the gguf package, and llama.cpp's programs where they are on PATH."""

import json
import re
import shutil
import subprocess
from collections import defaultdict

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.tiny_model import CHAT_TEMPLATE, SPECIAL_TOKENS

ARCHITECTURES = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
GGUF_NAMES = {"mistral": "llama", "mixtral": "llama", "gemma3_text": "gemma3", "ernie4_5_moe": "ernie4_5-moe"}
GGUF_NAMES |= {"qwen2_moe": "qwen2moe", "qwen3_moe": "qwen3moe"}
GGUF_NAMES |= {"qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe"}
PAIRED = ("llama", "granite", "granitemoe", "smollm3")
# Each with the keys of config.json that may hold it.
SETTINGS = {
    "block_count": "num_hidden_layers n_layer",
    "context_length": "max_position_embeddings n_positions",
    "embedding_length": "hidden_size n_embd",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads n_head",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_local_experts num_experts moe_num_experts",
    "expert_used_count": "num_experts_per_tok moe_k",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "leading_dense_block_count": "moe_layer_start_index",
    "interleave_moe_layer_step": "moe_layer_interval",
    "shortconv.l_cache": "conv_L_cache",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
needs_llama_cpp = pytest.mark.skipif(
    not all(shutil.which(f"llama-{tool}") for tool in ("tokenize", "quantize", "debug")),
    reason="llama.cpp's programs are not on PATH",
)


def run_llama_cpp(tool, *words):
    result = subprocess.run([f"llama-{tool}", *map(str, words)], capture_output=True, timeout=300)
    assert result.returncode == 0, result.stderr.decode(errors="replace")[-2000:]
    return result.stdout


def llama_cpp_logits(path, prompt, *more):
    """The logits after the prompt, with float32 keys and values."""
    folder = path.parent / f"{path.stem}-logits"
    flags = ["-t", 1, "-c", 256, "-fa", "off", "-ctk", "f32", "-ctv", "f32", "--no-warmup", *more]
    run_llama_cpp("debug", "-m", path, "-p", prompt, *flags, "--save-logits", "--logits-output-dir", folder)
    return np.fromfile(folder / f"llamacpp-{path.stem}.bin", np.float32)


def write_file(path, metadata, tensors=(), **options):
    """A tensor is an array, or its bytes and kind. A value of None leaves its key out."""
    metadata = {"general.architecture": "llama"} | metadata
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"), **options)
    for key, value in metadata.items():
        if type(value) is int and value >= 0:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in dict(tensors).items():
        if isinstance(tensor, tuple):
            writer.add_tensor(name, tensor[0], raw_dtype=gguf.GGMLQuantizationType[tensor[1]])
        elif tensor is not None:
            writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def stored_as(weight, kind):
    if kind == "Q1_0":  # the package cannot write it
        groups = weight.reshape(len(weight), -1, 128)
        scales = np.abs(groups).mean(-1, keepdims=True).astype(np.float16).view(np.uint8)
        signs = np.packbits(groups >= 0, axis=-1, bitorder="little")
        return np.concatenate([scales, signs], -1).reshape(len(weight), -1), kind
    return gguf.quantize(weight, gguf.GGMLQuantizationType[kind]), kind


def write_gguf(path, folder, kind="F32", metadata=(), tensors=(), **options):
    """Converts a tiny model's folder. `metadata` and `tensors` add to the file's, or replace them."""
    config = json.loads((folder / "config.json").read_text())
    architecture = GGUF_NAMES.get(config["model_type"], config["model_type"])
    settings = _settings(architecture, config)
    own = {f"{architecture}.{key}": value for key, value in settings.items()}
    own |= {"general.architecture": architecture, **_tokenizer_metadata(folder)}
    names = gguf.get_tensor_name_map(
        ARCHITECTURES.get(architecture, gguf.MODEL_ARCH.QWEN3), settings["block_count"]
    )
    stored = {}
    for name, weight in _converted(architecture, folder, settings["attention.key_length"]):
        if ".linear_attn." in name:
            name, weight = _in_delta_net(name, weight, config)
        name = name if name.startswith("blk.") else names.get_name(name, try_suffixes=(".weight", ".bias"))
        is_small = weight.ndim == 1 or re.search(r"gate_inp|position|conv(1d)?\.weight", name)
        stored[name] = weight if is_small else stored_as(weight, kind)
        if architecture == "lfm2" and "ffn_up" in name:
            own["lfm2.feed_forward_length"] = len(weight)
    rope = config.get("rope_parameters", {})
    lists = [own for own in ("short", "long") if f"{own}_factor" in rope]
    stored |= {f"rope_factors_{own}.weight": np.float32(rope[f"{own}_factor"]) for own in lists}
    return write_file(path, own | dict(metadata), stored | dict(tensors), **options)


def _settings(architecture, config):
    """What llama.cpp's converter writes."""
    settings = {
        key: next((config[name] for name in names.split() if config.get(name) is not None), None)
        for key, names in SETTINGS.items()
    }
    head_dim = config.get("head_dim") or settings["embedding_length"] // settings["attention.head_count"]
    settings |= {"attention.key_length": head_dim, "attention.value_length": head_dim}
    if architecture == "gpt2":
        return settings | {"feed_forward_length": 4 * config["n_embd"]}
    rope = config.get("rope_parameters", config)
    if architecture.startswith("gemma") or config["model_type"] == "mixtral":
        settings["attention.sliding_window"] = config["sliding_window"]
    if "full_attention" in rope:
        settings["rope.freq_base_swa"], rope = rope["sliding_attention"]["rope_theta"], rope["full_attention"]
    if rope.get("rope_type") in ("linear", "yarn"):
        settings |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if architecture == "phi3":
        settings["rope.dimension_count"] = int(head_dim * rope["partial_rotary_factor"])
    if architecture == "lfm2":
        count = config["num_key_value_heads"]
        settings["attention.head_count_kv"] = [count * (kind != "conv") for kind in config["layer_types"]]
    if architecture.startswith("qwen35"):
        settings |= {
            "rope.dimension_count": head_dim // 4,
            "rope.dimension_sections": [*rope.get("mrope_section", [11, 11, 10]), 0],
            "full_attention_interval": config["layer_types"].index("full_attention") + 1,
            "ssm.inner_size": config["linear_num_value_heads"] * config["linear_value_head_dim"],
        }
    settings["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    settings["rope.scaling.attn_factor"] = rope.get("attention_factor")
    if shared := config.get("moe_num_shared_experts"):
        settings["expert_shared_feed_forward_length"] = shared * config["moe_intermediate_size"]
    return settings | {"rope.freq_base": rope["rope_theta"]}


def _converted(architecture, folder, head_dim):
    """Tensors as that converter lays them out. Experts have GGUF's names already."""
    experts = defaultdict(dict)
    for name, weight in load_file(folder / "model.safetensors").items():
        weight = weight.astype(np.float32)
        if architecture in PAIRED and re.search(r"[qk]_proj\.", name):
            halves = weight.reshape(-1, 2, head_dim // 2, *weight.shape[1:])
            weight = np.stack([halves[:, 0], halves[:, 1]], axis=2).reshape(weight.shape)
        if found := re.search(r"layers\.(\d+).*experts\.(\d+)\.(\w+)", name):
            part = {"w1": "gate", "w2": "down", "w3": "up"}.get(found[3], found[3].removesuffix("_proj"))
            experts[f"blk.{found[1]}.ffn_{part}_exps.weight"][int(found[2])] = weight
        elif "input_linear" in name:
            for part, half in zip(("gate", "up"), np.split(weight, 2, axis=1), strict=True):
                yield f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight", np.ascontiguousarray(half)
        elif "correction" in name:
            yield f"blk.{name.split('.')[2]}.exp_probs_b.bias", weight.ravel()
        elif "shared_expert_gate" in name:
            yield name, weight.ravel()
        elif ".c_" in name:
            yield name, np.ascontiguousarray(weight.T)
        elif weight.ndim == 3 and ".conv" in name:
            yield name, weight[:, 0]
        else:
            adds_one = architecture.startswith(("gemma", "qwen35")) and "linear_attn" not in name
            yield name, weight + 1 if adds_one and "norm" in name else weight
    for name, each in experts.items():
        yield name, np.stack([each[number] for number in sorted(each)])


def _in_delta_net(name, weight, config):
    weight = -np.exp(weight) if name.endswith("A_log") else weight
    return name.replace("dt_bias", "dt_proj.bias"), tiled(name, weight, config)


def tiled(name, weight, config):
    """A weight of Gated DeltaNet with its value heads in the file's order: the key head changes fastest."""
    if ".norm." in name:
        return weight
    if "out_proj" in name:
        return np.ascontiguousarray(tiled("", weight.T, config).T)
    groups, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    before = 2 * groups * config["linear_key_head_dim"] if re.search("qkv|conv1d", name) else 0
    by_head = weight[before:].reshape(groups, heads // groups, -1).swapaxes(0, 1)
    return np.concatenate([weight[:before], by_head.reshape(-1, *weight.shape[1:])])


def _tokenizer_metadata(folder):
    ids = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))["model"]["vocab"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": [*sorted(ids, key=ids.get), *SPECIAL_TOKENS],
        "tokenizer.ggml.token_type": [1] * len(ids) + [3] * len(SPECIAL_TOKENS),
        "tokenizer.ggml.merges": ["Ā Ā"],  # llama.cpp wants one, and this one makes no token
        "tokenizer.ggml.bos_token_id": 257,
        "tokenizer.ggml.eos_token_id": 258,
        "tokenizer.ggml.padding_token_id": 259,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }
