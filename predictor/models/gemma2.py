"""Gemma 2: a norm before and after each branch, GeGLU, a window in every other layer, and soft caps."""

from typing import Any

from predictor.checkpoints.gguf.config import GgufSettings, usual_config
from predictor.checkpoints.gguf.naming import GgufNaming, less_one
from predictor.graph.config import Config
from predictor.graph.family import Family
from predictor.graph.graph import Graph
from predictor.graph.weights import NormWeight, Weights
from predictor.models import llama
from predictor.ops.program import Value

DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
GGUF_MODULES = {
    "blk.N.post_attention_norm": "model.layers.N.post_attention_layernorm",
    "blk.N.ffn_norm": "model.layers.N.pre_feedforward_layernorm",
    "blk.N.post_ffw_norm": "model.layers.N.post_feedforward_layernorm",
}
GGUF_RESTORES = {r".*norm\.weight": less_one}


def norm(config: Config, module: Weights) -> NormWeight:
    return module.rms_norm(config.norm_eps, plus=1)


def soft_cap(config: Config, key: str) -> float:
    return config.positive(key) if config.get(key) else 0.0


def attend(g: Graph, config: Config, layer: Weights, qkv: Value) -> Value:
    return g.attention(
        qkv,
        config.num_heads,
        config.rope,
        window=config.window(layer.layer, by_default=layer.layer % 2 == 0),
        scale=config.positive("query_pre_attn_scalar") ** -0.5,
        soft_cap=soft_cap(config, "attn_logit_softcapping"),
    )


def build(g: Graph, config: Config, w: Weights, attend: llama.Branch = attend) -> None:
    config.get("hidden_act")  # transformers reads only the next
    config.expect("hidden_activation", "gelu_pytorch_tanh", "gelu_new")
    hidden, bias = config.hidden_size, config.switch("attention_bias")
    queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
    x = g.multiply(g.embed(w["model.embed_tokens"].matrix(config.vocab_size), hidden), hidden**0.5)
    for layer in w["model.layers"].layers(config.num_layers):
        matrix = layer["self_attn"].stacked(q_proj=queries, k_proj=keys, v_proj=keys)
        qkv = g.linear(x, matrix, norm=norm(config, layer["input_layernorm"]), bias=bias)
        out = g.linear(attend(g, config, layer, qkv), layer["self_attn.o_proj"].matrix(hidden), bias=bias)
        x = g.add(x, g.norm(out, norm(config, layer["post_attention_layernorm"])))
        gate_up = layer["mlp"].geglu("gate_proj", "up_proj", config.intermediate_size)
        inner = g.linear(x, gate_up, norm=norm(config, layer["pre_feedforward_layernorm"]))
        out = g.linear(inner, layer["mlp.down_proj"].matrix(hidden))
        x = g.add(x, g.norm(out, norm(config, layer["post_feedforward_layernorm"])))
        g.tap(x)
    cap = soft_cap(config, "final_logit_softcapping")
    last = norm(config, w["model.norm"])._replace(times=1 / (cap or 1))
    logits = g.logits(x, w["lm_head"].matrix(config.vocab_size), norm=last)
    if cap:
        g.multiply(g.tanh(logits), cap)


def shared_gguf_config(settings: GgufSettings, layers_of_27b: int, period: int) -> dict[str, Any]:
    """The file omits the scores' scale, which llama.cpp tells by the model's size."""
    settings.expect("attention.sliding_window_pattern", period)
    window = settings.take("attention.sliding_window")
    config = usual_config(settings)
    is_27b = config["num_hidden_layers"] == layers_of_27b
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    cap = settings.take("final_logit_softcapping")
    return config | {
        "sliding_window": window,
        "query_pre_attn_scalar": scalar,
        "final_logit_softcapping": cap,
    }


def gguf_config(settings: GgufSettings) -> dict[str, Any]:
    config = shared_gguf_config(settings, layers_of_27b=46, period=2)
    return config | {
        "sliding_window": config["sliding_window"] or 4096,
        "attn_logit_softcapping": settings.take("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": config["final_logit_softcapping"] or 30.0,
    }


FAMILY = Family(
    name="Gemma2",
    model_type="gemma2",
    architecture="Gemma2ForCausalLM",
    build=build,
    gguf=GgufNaming("gemma2", modules=GGUF_MODULES, read_config=gguf_config, restores=GGUF_RESTORES),
    tokenizer_class="GemmaTokenizer",
    defaults=DEFAULTS
    | {
        "vocab_size": 256000,
        "max_position_embeddings": 8192,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    },
)
