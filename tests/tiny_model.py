"""A random checkpoint, a Llama unless told, small enough to write and run inside a test."""

import json
import re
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
RECURRENT = {
    "lfm2": {
        "architectures": ["Lfm2ForCausalLM"],
        "model_type": "lfm2",
        "layer_types": ["conv", "full_attention", "conv"],
        "conv_L_cache": 3,
        "block_auto_adjust_ff_dim": False,
    },
    "qwen3_5": {
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "head_dim": 16,
        "linear_conv_kernel_dim": 4,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    },
}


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


def write_recurrent_model(folder, family="qwen3_5", **overrides):
    """One of RECURRENT, whose second layer of three is attention."""
    return write_tiny_model(folder, **RECURRENT[family] | {"num_hidden_layers": 3} | overrides)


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
    change = {"lfm2": _as_lfm2, "qwen3_5_text": _as_qwen3_5}.get(config["model_type"])
    return change(weights, config, linear, rng) if change else weights


def _with_mixers(weights, config, attention, recurrent):
    """Each layer gets what one of the two functions gives, and a recurrent one loses its attention."""
    for layer, kind in enumerate(config["layer_types"]):
        start, attends = f"model.layers.{layer}.", kind == "full_attention"
        weights = {k: own for k, own in weights.items() if attends or not k.startswith(f"{start}self_attn")}
        weights |= {start + name: own for name, own in (attention if attends else recurrent)().items()}
    return weights


def _as_lfm2(weights, config, linear, rng):
    hidden = config["hidden_size"]
    head_dim = hidden // config["num_attention_heads"]

    def attention():
        return {f"self_attn.{own}_layernorm.weight": rng.uniform(1, 2, head_dim) for own in "qk"}

    def convolution():
        return {
            "conv.in_proj.weight": linear(3 * hidden, hidden),
            "conv.conv.weight": linear(hidden, config["conv_L_cache"])[:, None],
            "conv.out_proj.weight": linear(hidden, hidden),
        }

    names = {"model.norm": "model.embedding_norm", "input_layernorm": "operator_norm", "o_proj": "out_proj"}
    names |= {"post_attention_layernorm": "ffn_norm", "mlp.gate_proj": "feed_forward.w1"}
    names |= {"mlp.down_proj": "feed_forward.w2", "mlp.up_proj": "feed_forward.w3"}
    return {
        re.sub("|".join(names), lambda found: names[found[0]], name): own
        for name, own in _with_mixers(weights, config, attention, convolution).items()
    }


def _as_qwen3_5(weights, config, linear, rng):
    hidden, heads, dim = (
        config[k] for k in ("hidden_size", "linear_num_value_heads", "linear_value_head_dim")
    )
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + heads * dim

    def attention():
        norms = {f"self_attn.{own}_norm.weight": rng.uniform(0, 1, config["head_dim"]) for own in "qk"}
        queries = config["num_attention_heads"] * config["head_dim"]
        return norms | {"self_attn.q_proj.weight": linear(2 * queries, hidden)}

    def delta_net():
        outputs = {"qkv": channels, "z": heads * dim, "b": heads, "a": heads}
        parts = {f"in_proj_{name}.weight": linear(count, hidden) for name, count in outputs.items()} | {
            "conv1d.weight": linear(channels, config["linear_conv_kernel_dim"])[:, None],
            "A_log": np.linspace(-5, 0, heads),  # the first head remembers some hundred tokens
            "dt_bias": rng.normal(0, 0.5, heads),
            "norm.weight": rng.uniform(0.7, 1.3, dim),
            "out_proj.weight": linear(hidden, heads * dim),
        }
        return {f"linear_attn.{name}": own for name, own in parts.items()}

    centred = {name: own - 1 if "norm" in name else own for name, own in weights.items()}
    return _with_mixers(centred, config, attention, delta_net)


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
