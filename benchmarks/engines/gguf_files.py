"""GGUF files of a Llama checkpoint with a byte-level BPE tokenizer, as SmolLM2 has."""

import ctypes
import json
import os
from pathlib import Path
from typing import Any

import numpy as np

# In these formats every engine loads the same file. In the others, we load the checkpoint itself.
SHARED_FILE_FORMATS = ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0", "Q1_0")
KINDS = {"bf16": "bf16", "int8": "Q8_0", "int4": "Q4_0"} | {kind: kind for kind in SHARED_FILE_FORMATS}


def gguf_path(gguf_folder: str | Path, model: str, kind: str) -> Path:
    return Path(gguf_folder) / f"{model}-{kind}.gguf"


def gguf_file(folder: str, gguf_folder: str, model: str, kind: str) -> str:
    """MODEL-KIND.gguf, written if it isn't there. `kind` is bf16, f16 or a shared format."""
    path = gguf_path(gguf_folder, model, kind)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        if kind.startswith("Q"):
            _quantize(gguf_file(folder, gguf_folder, model, "bf16"), f"{path}.part", kind)
        else:
            _convert(Path(folder), f"{path}.part", kind)
        os.replace(f"{path}.part", path)
    return str(path)


def _quantize(source: str, target: str, kind: str) -> None:
    import llama_cpp

    parameters = llama_cpp.llama_model_quantize_default_params()
    parameters.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.byref(parameters)):
        raise RuntimeError(f"llama.cpp could not quantize {source}")


def _convert(folder: Path, target: str, kind: str) -> None:
    import gguf
    import ml_dtypes
    from safetensors.numpy import load_file

    config = json.loads((folder / "config.json").read_bytes())
    if config["model_type"] != "llama":
        raise ValueError(f"write {target.removesuffix('.part')} with llama.cpp's converter")
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind.upper()}"])
    _describe_model(writer, config)
    _describe_tokenizer(writer, json.loads((folder / "tokenizer.json").read_bytes()), config)
    if template := json.loads((folder / "tokenizer_config.json").read_bytes()).get("chat_template"):
        writer.add_chat_template(template)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half_head = config["hidden_size"] // config["num_attention_heads"] // 2
    for shard in sorted(folder.glob("*.safetensors")):
        for name, weight in load_file(shard).items():
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                # transformers rotates a head's halves against each other, and GGUF its neighbouring rows.
                weight = weight[np.arange(len(weight)).reshape(-1, 2, half_head).transpose(0, 2, 1).ravel()]
            stored = names.get_name(name, try_suffixes=[".weight"])
            if weight.ndim == 1 or kind == "f16":
                writer.add_tensor(stored, weight.astype(np.float32 if weight.ndim == 1 else np.float16))
            else:
                bits = weight.astype(ml_dtypes.bfloat16).view(np.uint16)
                writer.add_tensor(stored, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _describe_model(writer: Any, config: dict[str, Any]) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])


def _describe_tokenizer(writer: Any, tokenizer: dict[str, Any], config: dict[str, Any]) -> None:
    normal, control = 1, 3
    added = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | added
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([control if token in added else normal for token in tokens])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
