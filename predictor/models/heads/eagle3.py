"""EAGLE-3 (Li et al., 2025): one Llama layer, whose attention reads a token's embedding beside a state."""

from predictor.graph.graph import Graph
from predictor.graph.weights import NormWeight, Weights
from predictor.models import llama
from predictor.models.heads import stepwise
from predictor.models.heads.base import SCORED_ROWS, Network, Parts
from predictor.ops.program import Value


def build(g: Graph, parts: Parts, w: Weights) -> Network:
    config, layer, own = parts.config, w["layers.0"], w["layers.0.self_attn"]
    config.expect("num_hidden_layers", 1)
    hidden, bias = config.hidden_size, config.switch("attention_bias")
    queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim

    def norm(module: Weights) -> NormWeight:
        return module.rms_norm(config.norm_eps)

    def head_norm(name: str) -> NormWeight | None:
        return norm(own[name]) if own[name]["weight"].name in parts.stored else None

    def enter(x: Value) -> Value:
        if config.switch("norm_before_fc"):
            x = g.norm(x, norm(w["input_norm"]))
        if config.switch("fc_norm"):
            size, modules = parts.feature_size, w["fc_norm"].layers(parts.features)
            spans = ((module, range(module.layer * size, (module.layer + 1) * size)) for module in modules)
            x = g.join(*(g.norm(g.columns(x, span), norm(module)) for module, span in spans))
        return g.linear(x, w["fc"].matrix(hidden))

    def step(state: Value, embedding: Value) -> tuple[Value, Value]:
        normed = g.norm(state, norm(layer["hidden_norm"]))
        both = g.join(g.norm(embedding, norm(layer["input_layernorm"])), normed)
        heads = g.attention(
            g.linear(both, own.stacked(q_proj=queries, k_proj=keys, v_proj=keys), bias=bias),
            config.num_heads,
            config.rope,
            query_norm=head_norm("q_norm"),
            key_norm=head_norm("k_norm"),
        )
        residual = g.take(normed if config.switch("norm_before_residual") else state, SCORED_ROWS)
        x = g.linear(g.take(heads, SCORED_ROWS), own["o_proj"].matrix(hidden), bias=bias, add=residual)
        x = llama.feed_forward(g, config, layer, x, bias="mlp_bias")
        last = g.norm(x, norm(w["norm"]))
        return g.linear(last, parts.output), last if config.switch("norm_output") else x

    return stepwise.record(g, parts, enter, step)
