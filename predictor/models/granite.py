"""Granite: Llama, with a scale on the embedding, the scores, each branch and the logits."""

from functools import partial
from typing import Any

from predictor.checkpoints.gguf.config import GgufSettings, usual_config
from predictor.checkpoints.gguf.naming import GgufNaming
from predictor.graph.config import Config
from predictor.graph.family import Family
from predictor.graph.graph import Graph
from predictor.graph.weights import Weights
from predictor.models import llama
from predictor.ops.program import Value

_SCALES = {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}


def attend(g: Graph, config: Config, layer: Weights, x: Value) -> Value:
    qkv = llama.project_qkv(g, config, layer, x, config.switch("attention_bias"))
    return g.attention(qkv, config.num_heads, config.rope, scale=config.positive("attention_multiplier", 1))


def build(g: Graph, config: Config, w: Weights, feed_forward: llama.Branch | None = None) -> None:
    """The residual is held over its multiplier, so that branches add to it unscaled. Only norms read it."""
    unit = config.positive("residual_multiplier", 1)
    llama.build(
        g,
        config.with_norm_eps(config.norm_eps / unit**2),
        w,
        attend,
        feed_forward or partial(llama.feed_forward, bias="mlp_bias"),
        out_bias="attention_bias",
        embedding_scale=config.positive("embedding_multiplier", 1) / unit,
        logit_scale=1 / config.positive("logits_scaling", 1),
    )


def gguf_config(settings: GgufSettings) -> dict[str, Any]:
    """To llama.cpp, a scale of 0 is none."""
    settings.expect("rope.scaling.finetuned", True)  # or else it leaves RoPE out
    config = usual_config(settings)
    scales = {key: scale for key, stored in _SCALES.items() if (scale := settings.take(stored))}
    return config | {"attention_multiplier": config["head_dim"] ** -0.5} | scales


FAMILY = Family(
    name="Granite",
    model_type="granite",
    architecture="GraniteForCausalLM",
    build=build,
    gguf=GgufNaming("granite", pairs_rows=True, read_config=gguf_config),
    tokenizer_class="GPT2Tokenizer",
)
