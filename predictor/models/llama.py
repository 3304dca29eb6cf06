"""Llama: RMSNorm before each branch, grouped-query attention with RoPE, and a SwiGLU MLP."""

from collections.abc import Callable

from predictor.checkpoints.gguf.naming import GgufNaming
from predictor.graph.config import Config
from predictor.graph.family import Family
from predictor.graph.graph import Graph
from predictor.graph.weights import Weights
from predictor.ops.program import Value

Attend = Callable[[Graph, Config, Weights, Value], Value]


def project_qkv(g: Graph, config: Config, layer: Weights, x: Value, bias: bool = False) -> Value:
    queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
    matrix = layer["self_attn"].stacked(q_proj=queries, k_proj=keys, v_proj=keys)
    return g.linear(x, matrix, norm=layer["input_layernorm"].rms_norm(config.norm_eps), bias=bias)


def attend(g: Graph, config: Config, layer: Weights, x: Value) -> Value:
    return g.attention(project_qkv(g, config, layer, x), config.num_heads, config.rope)


def build(g: Graph, config: Config, w: Weights, attend: Attend = attend) -> None:
    """A family that differs only in its attention gives its own."""
    hidden, epsilon = config.hidden_size, config.norm_eps
    x = g.embed(w["model.embed_tokens"].matrix(config.vocab_size), hidden)
    for layer in w["model.layers"].layers(config.num_layers):
        x = g.linear(attend(g, config, layer, x), layer["self_attn.o_proj"].matrix(hidden), add=x)
        gate_up = layer["mlp"].swiglu("gate_proj", "up_proj", config.intermediate_size)
        inner = g.linear(x, gate_up, norm=layer["post_attention_layernorm"].rms_norm(epsilon))
        x = g.linear(inner, layer["mlp.down_proj"].matrix(hidden), add=x)
        g.tap(x)
    g.logits(x, w["lm_head"].matrix(config.vocab_size), norm=w["model.norm"].rms_norm(epsilon))


FAMILY = Family(
    name="Llama",
    model_type="llama",
    architecture="LlamaForCausalLM",
    build=build,
    gguf=GgufNaming("llama", pairs_rows=True),
    tokenizer_class="LlamaTokenizer",
)
