"""Qwen3.5 and 3.6: Gated DeltaNet in three layers of four, and attention with a gate in the fourth."""

import numpy as np

from predictor.graph.config import Config
from predictor.graph.config_values import invalid
from predictor.graph.family import Family
from predictor.graph.graph import MOST_TAPS, Graph
from predictor.graph.rope import RopeStyle
from predictor.graph.weights import NormWeight, Weights
from predictor.models import llama, qwen3_5_gguf
from predictor.ops.program import Value

_MOST_HEADS, _MOST_HEAD_DIM = 1024, 512  # of the delta rule
DEFAULTS = {
    "vocab_size": 248320,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
ROPE_STYLE = RopeStyle(may_be_partial=True, has_sections=True)


def norm(config: Config, module: Weights) -> NormWeight:
    return module.rms_norm(config.norm_eps, plus=1)


def attend(g: Graph, config: Config, layer: Weights, x: Value) -> Value:
    """Up to `o_proj`. `q_proj` gives, head by head, a query and then the gate of that head's result."""
    config.expect("attn_output_gate", True)
    own, bias = layer["self_attn"], config.switch("attention_bias")
    queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
    matrix = own.stacked(q_proj=2 * queries, k_proj=keys, v_proj=keys)
    projected = g.linear(x, matrix, norm=norm(config, layer["input_layernorm"]), bias=bias)
    of_queries, of_gates = np.arange(2 * queries).reshape(config.num_heads, 2, -1).swapaxes(0, 1)
    heads = g.attention(
        g.columns(projected, [*of_queries.ravel().tolist(), *range(2 * queries, projected.width)]),
        config.num_heads,
        config.rope,
        query_norm=norm(config, own["q_norm"]),
        key_norm=norm(config, own["k_norm"]),
    )
    return g.multiply(heads, g.sigmoid(g.columns(projected, of_gates.ravel().tolist())))


def delta_net(g: Graph, config: Config, layer: Weights, x: Value) -> Value:
    """x plus the branch."""
    key_heads, heads = (config.size(f"linear_num_{own}_heads", most=_MOST_HEADS) for own in ("key", "value"))
    key_dim, dim = (config.size(f"linear_{own}_head_dim", most=_MOST_HEAD_DIM) for own in ("key", "value"))
    if heads % key_heads:
        raise invalid("linear_num_value_heads", heads, f"a multiple of linear_num_key_heads ({key_heads})")
    config.expect("output_gate_type", "silu", "swish")
    own, taps = layer["linear_attn"], config.size("linear_conv_kernel_dim", least=2, most=MOST_TAPS)
    values, channels = heads * dim, 2 * key_heads * key_dim + heads * dim
    before = norm(config, layer["input_layernorm"])
    # Three products, since GGUF files store them in different kinds, and no columns need be copied.
    z = g.linear(x, own["in_proj_z"].matrix(values), norm=before)
    beta_alpha = g.linear(x, own.stacked(in_proj_b=heads, in_proj_a=heads), norm=before)
    qkv = g.linear(x, own["in_proj_qkv"].matrix(channels), norm=before)
    read = g.delta_rule(
        g.convolution(qkv, own["conv1d"].kernel(channels, taps), taps, silu=True),
        beta_alpha,
        own["A_log"].vector(heads)._replace(is_logarithm=True, times=-1.0),
        own["dt_bias"].vector(heads),
        *(key_heads, key_dim, heads, dim),
        is_tiled=config.switch(qwen3_5_gguf.TILED),
    )
    normed = g.norm(read, own["norm"].rms_norm(config.norm_eps)._replace(repeats=heads), size=dim)
    return g.linear(g.multiply(normed, g.silu(z)), own["out_proj"].matrix(x.width), add=x)


def feed_forward(g: Graph, config: Config, layer: Weights, x: Value) -> Value:
    """x plus the branch."""
    before = norm(config, layer["post_attention_layernorm"])
    return llama.swiglu(g, layer["mlp"], x, before, config.intermediate_size)


def build(g: Graph, config: Config, w: Weights, feed_forward: llama.Branch = feed_forward) -> None:
    interval = config.size("full_attention_interval")
    recurs = config.recurrent_layers("linear_attention", lambda layer: (layer + 1) % interval > 0)

    def run_layer(g: Graph, config: Config, layer: Weights, x: Value) -> Value:
        if recurs[layer.layer]:
            x = delta_net(g, config, layer, x)
        else:
            heads, bias = attend(g, config, layer, x), config.switch("attention_bias")
            x = g.linear(heads, layer["self_attn.o_proj"].matrix(x.width), bias=bias, add=x)
        return feed_forward(g, config, layer, x)

    llama.stack(g, config, w, run_layer, norm(config, w["model.norm"]))


FAMILY = Family(
    name="Qwen3.5",
    model_type="qwen3_5_text",
    architecture="Qwen3_5ForCausalLM",
    build=build,
    gguf=qwen3_5_gguf.DENSE,
    tokenizer_class="Qwen3_5Tokenizer",
    defaults=DEFAULTS,
    rope_style=ROPE_STYLE,
)
