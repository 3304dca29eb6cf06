"""A model's own layer for multi-token prediction, in Qwen3.5 and ERNIE 4.5. Only its first is used."""

from collections.abc import Container
from functools import partial
from typing import NamedTuple

from predictor.graph.graph import Graph
from predictor.graph.weights import Weights
from predictor.models import ernie4_5, ernie4_5_moe, llama, qwen3_5, qwen3_5_moe
from predictor.models.heads import stepwise
from predictor.models.heads.base import SCORED_ROWS, Network, Parts
from predictor.ops.program import Value


class Variant(NamedTuple):
    embedding_norm: str
    state_norm: str
    projection: str
    layer: str
    last_norm: str
    attend: llama.Branch
    feed_forward: llama.Branch
    out_bias: str
    plus: float = 0.0  # to the weights of its norms


_QWEN = Variant(
    embedding_norm="mtp.pre_fc_norm_embedding",
    state_norm="mtp.pre_fc_norm_hidden",
    projection="mtp.fc",
    layer="mtp.layers.0",
    last_norm="mtp.norm",
    attend=qwen3_5.attend,
    feed_forward=qwen3_5.feed_forward,
    out_bias="attention_bias",
    plus=1.0,
)
_ERNIE = Variant(
    embedding_norm="model.mtp_emb_norm.0",
    state_norm="model.mtp_hidden_norm.0",
    projection="model.mtp_linear_proj.0",
    layer="model.mtp_block.0",
    last_norm="model.norm",
    attend=ernie4_5.attend,
    feed_forward=ernie4_5.feed_forward,
    out_bias="use_bias",
)
_VARIANTS = {
    qwen3_5.FAMILY.model_type: _QWEN,
    qwen3_5_moe.FAMILY.model_type: _QWEN._replace(feed_forward=qwen3_5_moe.feed_forward),
    ernie4_5.FAMILY.model_type: _ERNIE,
    ernie4_5_moe.FAMILY.model_type: _ERNIE,
}


def may_have(model_type: str) -> bool:
    return model_type in _VARIANTS


def is_in(model_type: str, stored: Container[str]) -> bool:
    """By the tensors, since a fine-tune often drops them and keeps the config."""
    return may_have(model_type) and f"{_VARIANTS[model_type].projection}.weight" in stored


def build(g: Graph, parts: Parts, w: Weights, model_type: str) -> Network:
    """Its one feature is the state after the target's last layer, and its config is the target's."""
    config, own = parts.config, _VARIANTS[model_type]
    layer, hidden = w[own.layer], config.hidden_size

    def norm(x: Value, module: str) -> Value:
        return g.norm(x, w[module].rms_norm(config.norm_eps, plus=own.plus))

    def step(state: Value, embedding: Value) -> tuple[Value, Value]:
        both = g.join(norm(embedding, own.embedding_norm), norm(state, own.state_norm))
        x = g.linear(both, w[own.projection].matrix(hidden))
        heads, bias = g.take(own.attend(g, config, layer, x), SCORED_ROWS), config.switch(own.out_bias)
        x = g.linear(heads, layer["self_attn.o_proj"].matrix(hidden), bias=bias, add=g.take(x, SCORED_ROWS))
        last = norm(own.feed_forward(g, config, layer, x), own.last_norm)
        return g.linear(last, parts.output), last

    return stepwise.record(g, parts, partial(norm, module="model.norm"), step)
