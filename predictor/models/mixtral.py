"""Mixtral: Mistral, with a mixture of experts for its MLP."""

from functools import partial
from typing import Any

from predictor.checkpoints.gguf.config import GgufSettings, expert_config
from predictor.checkpoints.gguf.naming import GgufNaming
from predictor.checkpoints.paddlenlp_naming import PaddleNaming
from predictor.graph.config import Config
from predictor.graph.family import Family
from predictor.graph.graph import Graph
from predictor.graph.weights import Weights
from predictor.models import llama, mistral
from predictor.ops.program import Value

DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}
# All that PaddleNLP's layers read, with their defaults.
_PADDLENLP_SETTINGS = DEFAULTS | {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "hidden_act": "silu",
}


def feed_forward(g: Graph, config: Config, layer: Weights, x: Value) -> Value:
    normed = g.norm(x, layer["post_attention_layernorm"].rms_norm(config.norm_eps))
    return g.experts(
        normed, layer["mlp"], *config.experts("num_local_experts"), config.intermediate_size, add=x
    )


def gguf_config(settings: GgufSettings) -> dict[str, Any]:
    return mistral.gguf_config(settings) | expert_config(settings, "num_local_experts")


def paddlenlp_config(raw: dict[str, Any]) -> dict[str, Any]:
    """PaddleNLP lacks the window, so it agrees with us only within that."""
    window = None if raw.get("use_sliding_window") is False else raw.get("sliding_window")
    config = {key: raw.get(key, default) for key, default in _PADDLENLP_SETTINGS.items()}
    return config | {"sliding_window": window}


FAMILY = Family(
    name="Mixtral",
    model_type="mixtral",
    architecture="MixtralForCausalLM",
    build=partial(llama.build, attend=mistral.attend, feed_forward=feed_forward),
    renames={
        r"\.block_sparse_moe\.": ".mlp.",
        r"\.w1\.": ".gate_proj.",
        r"\.w2\.": ".down_proj.",
        r"\.w3\.": ".up_proj.",
    },
    gguf=GgufNaming("llama", pairs_rows=True, read_config=gguf_config, needs="expert_count"),
    paddle=PaddleNaming(architectures=("MixtralForCausalLM", "MixtralModel"), read_config=paddlenlp_config),
    tokenizer_class="LlamaTokenizer",
    defaults=DEFAULTS,
)
