"""A random Llama checkpoint, small enough to write and run inside a test."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

# Token ids 0 to 255 are the bytes of that value; these follow.
SPECIAL_TOKENS = ["<|endoftext|>", "<|start|>", "<|end|>", "<|pad|>"]
END_TOKEN_IDS = (256, 258)
CHAT_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


def write_tiny_model(folder, *, seed=0, dtype="float32", shards=1, **config_overrides):
    """Write config, weights and tokenizer into `folder`, and return it."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": 256 + len(SPECIAL_TOKENS),
        "hidden_size": 64,
        "intermediate_size": 160,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "bos_token_id": 257,
        "eos_token_id": list(END_TOKEN_IDS),
        "torch_dtype": dtype,
        **config_overrides,
    }
    _write_json(folder / "config.json", config)
    _write_json(folder / "generation_config.json", {"eos_token_id": config["eos_token_id"]})
    weights = _random_weights(config, np.random.default_rng(seed))
    _write_weights(folder, {name: array.astype(DTYPES[dtype]) for name, array in weights.items()}, shards)
    _write_tokenizer(folder)
    return folder


def write_sliding_model(folder, layers=("sliding", "full"), window=40, **overrides):
    """A Mistral, whose layers are of these kinds."""
    family = {"architectures": ["MistralForCausalLM"], "model_type": "mistral", "sliding_window": window}
    kinds = {"layer_types": [f"{kind}_attention" for kind in layers], "num_hidden_layers": len(layers)}
    return write_tiny_model(folder, **family, **kinds, max_position_embeddings=4096, **overrides)


def _write_json(path, value):
    path.write_text(json.dumps(value, indent=1), encoding="utf-8")


def _random_weights(config, rng):
    vocab, hidden, inner = config["vocab_size"], config["hidden_size"], config["intermediate_size"]
    heads = config["num_attention_heads"]
    kv_heads = config["num_key_value_heads"] or heads
    head_dim = config.get("head_dim") or hidden // heads

    def linear(outputs, inputs, gain=1.0):
        """Inputs of unit spread give outputs of spread `gain`."""
        return rng.standard_normal((outputs, inputs), dtype=np.float32) * (gain / inputs**0.5)

    def norm():
        return rng.uniform(0.7, 1.3, hidden).astype(np.float32)

    # The embedding is small beside what the layers add, so a tied model does not just repeat its input.
    weights = {"model.embed_tokens.weight": linear(vocab, hidden, 2.0)}
    for layer in range(config["num_hidden_layers"]):
        parts = {
            "input_layernorm": norm(),
            "self_attn.q_proj": linear(heads * head_dim, hidden, 1.5),  # sharp attention: context matters
            "self_attn.k_proj": linear(kv_heads * head_dim, hidden, 1.5),
            "self_attn.v_proj": linear(kv_heads * head_dim, hidden),
            "self_attn.o_proj": linear(hidden, heads * head_dim),
            "post_attention_layernorm": norm(),
            "mlp.gate_proj": linear(inner, hidden),
            "mlp.up_proj": linear(inner, hidden),
            "mlp.down_proj": linear(hidden, inner),
        }
        weights.update({f"model.layers.{layer}.{part}.weight": array for part, array in parts.items()})
    weights["model.norm.weight"] = norm()
    if not config["tie_word_embeddings"]:
        weights["lm_head.weight"] = linear(vocab, hidden, 2.0)
    return weights


def _write_weights(folder, weights, shards):
    if shards == 1:
        save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
        return
    weight_map = {}
    for shard in range(shards):
        file_name = f"model-{shard + 1:05d}-of-{shards:05d}.safetensors"
        names = list(weights)[shard::shards]
        save_file({name: weights[name] for name in names}, folder / file_name, metadata={"format": "pt"})
        weight_map.update(dict.fromkeys(names, file_name))
    metadata = {"total_size": sum(array.nbytes for array in weights.values())}
    _write_json(folder / "model.safetensors.index.json", {"metadata": metadata, "weight_map": weight_map})


def _byte_vocabulary():
    """Byte-level BPE spells a printable byte as itself, and the others as U+0100 onwards."""
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(char for char in alphabet if ord(char) > 255))
    return {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}


def _write_tokenizer(folder):
    tokenizer = Tokenizer(models.BPE(_byte_vocabulary(), merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|start|>",
        "eos_token": "<|end|>",
        "pad_token": "<|pad|>",
        "chat_template": CHAT_TEMPLATE,
    }
    _write_json(folder / "tokenizer_config.json", settings)
