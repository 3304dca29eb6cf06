"""Mixtral: Mistral, with a mixture of experts for its MLP."""

from functools import partial
from typing import Any

from predictor.checkpoints.gguf.config import GgufSettings, expert_config
from predictor.checkpoints.gguf.naming import GgufNaming
from predictor.graph.config import Config
from predictor.graph.family import Family
from predictor.graph.graph import Graph
from predictor.graph.weights import Weights
from predictor.models import llama, mistral
from predictor.ops.program import Value


def feed_forward(g: Graph, config: Config, layer: Weights, x: Value) -> Value:
    normed = g.norm(x, layer["post_attention_layernorm"].rms_norm(config.norm_eps))
    return g.experts(
        normed, layer["mlp"], *config.experts("num_local_experts"), config.intermediate_size, add=x
    )


def gguf_config(settings: GgufSettings) -> dict[str, Any]:
    return mistral.gguf_config(settings) | expert_config(settings, "num_local_experts")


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
    tokenizer_class="LlamaTokenizer",
    defaults={
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
)
