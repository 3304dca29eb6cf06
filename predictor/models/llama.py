"""Llama: RMSNorm before each branch, grouped-query attention with RoPE, and a SwiGLU MLP."""

from collections.abc import Callable
from functools import partial

from predictor.checkpoints.gguf.naming import GgufNaming
from predictor.graph.config import Config
from predictor.graph.family import Family
from predictor.graph.graph import Graph
from predictor.graph.weights import NormWeight, Weights
from predictor.ops.program import Value

Branch = Callable[[Graph, Config, Weights, Value], Value]


def project_qkv(g: Graph, config: Config, layer: Weights, x: Value, bias: bool = False) -> Value:
    queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
    matrix = layer["self_attn"].stacked(q_proj=queries, k_proj=keys, v_proj=keys)
    return g.linear(x, matrix, norm=layer["input_layernorm"].rms_norm(config.norm_eps), bias=bias)


def attend(g: Graph, config: Config, layer: Weights, x: Value) -> Value:
    qkv = project_qkv(g, config, layer, x, config.switch("attention_bias"))
    return g.attention(qkv, config.num_heads, config.rope)


def swiglu(g: Graph, mlp: Weights, x: Value, norm: NormWeight, width: int, bias: bool = False) -> Value:
    """x + mlp(norm(x))."""
    inner = g.linear(x, mlp.swiglu("gate_proj", "up_proj", width), norm=norm, bias=bias)
    return g.linear(inner, mlp["down_proj"].matrix(x.width), bias=bias, add=x)


def feed_forward(g: Graph, config: Config, layer: Weights, x: Value, bias: str | None = None) -> Value:
    norm = layer["post_attention_layernorm"].rms_norm(config.norm_eps)
    return swiglu(g, layer["mlp"], x, norm, config.intermediate_size, bool(bias and config.switch(bias)))


def stack(
    g: Graph, config: Config, w: Weights, run_layer: Branch, norm: NormWeight, embedding_scale: float = 1.0
) -> None:
    """The embedding, the layers, and the logits after a last `norm`."""
    x = g.embed(w["model.embed_tokens"].matrix(config.vocab_size), config.hidden_size)
    x = x if embedding_scale == 1 else g.multiply(x, embedding_scale)
    for layer in w["model.layers"].layers(config.num_layers):
        x = run_layer(g, config, layer, x)
        g.tap(x)
    g.logits(x, w["lm_head"].matrix(config.vocab_size), norm=norm)


def build(
    g: Graph,
    config: Config,
    w: Weights,
    attend: Branch = attend,
    feed_forward: Branch = feed_forward,
    out_bias: str | None = None,
    embedding_scale: float = 1.0,
    logit_scale: float = 1.0,
) -> None:
    """A family gives its own for a branch that differs. `out_bias` is the key for a bias after attention."""
    has_bias = bool(out_bias and config.switch(out_bias))

    def run_layer(g: Graph, config: Config, layer: Weights, x: Value) -> Value:
        heads = attend(g, config, layer, x)
        x = g.linear(heads, layer["self_attn.o_proj"].matrix(x.width), bias=has_bias, add=x)
        return feed_forward(g, config, layer, x)

    norm = w["model.norm"].rms_norm(config.norm_eps, times=logit_scale)
    stack(g, config, w, run_layer, norm, embedding_scale)


build_with_biases = partial(
    build, feed_forward=partial(feed_forward, bias="mlp_bias"), out_bias="attention_bias"
)

FAMILY = Family(
    name="Llama",
    model_type="llama",
    architecture="LlamaForCausalLM",
    build=build_with_biases,
    gguf=GgufNaming("llama", pairs_rows=True),
    tokenizer_class="LlamaTokenizer",
)
