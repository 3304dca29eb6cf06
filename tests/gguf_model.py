"""GGUF files for tests, written by the gguf package, and llama.cpp's programs where they are on PATH."""

import json
import shutil
import subprocess

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.tiny_model import CHAT_TEMPLATE, SPECIAL_TOKENS

ARCHITECTURES = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
needs_llama_cpp = pytest.mark.skipif(
    not all(shutil.which(f"llama-{tool}") for tool in ("tokenize", "quantize", "debug")),
    reason="llama.cpp's programs are not on PATH",
)


def run_llama_cpp(tool, *words):
    result = subprocess.run([f"llama-{tool}", *map(str, words)], capture_output=True, timeout=300)
    assert result.returncode == 0, result.stderr.decode(errors="replace")[-2000:]
    return result.stdout


def llama_cpp_logits(path, prompt):
    """The logits after the prompt, with float32 keys and values."""
    folder = path.parent / f"{path.stem}-logits"
    flags = ["-t", 1, "-c", 256, "-fa", "off", "-ctk", "f32", "-ctv", "f32", "--no-warmup"]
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
    architecture = config["model_type"].replace("mistral", "llama")
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    settings = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "rope.freq_base": config.get("rope_parameters", config)["rope_theta"],
    }
    own = {f"{architecture}.{key}": value for key, value in settings.items()}
    own |= {"general.architecture": architecture, **_tokenizer_metadata(folder)}
    names = gguf.get_tensor_name_map(
        ARCHITECTURES.get(architecture, gguf.MODEL_ARCH.QWEN3), config["num_hidden_layers"]
    )
    stored = {}
    for name, weight in load_file(folder / "model.safetensors").items():
        weight = weight.astype(np.float32)
        if architecture == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            halves = weight.reshape(-1, 2, head_dim // 2, weight.shape[1])
            weight = np.stack([halves[:, 0], halves[:, 1]], axis=2).reshape(weight.shape)
        stored_name = names.get_name(name, try_suffixes=(".weight", ".bias"))
        stored[stored_name] = stored_as(weight, kind) if weight.ndim == 2 else weight
    return write_file(path, own | dict(metadata), stored | dict(tensors), **options)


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
