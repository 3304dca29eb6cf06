"""Qwen3.5-MoE and Qwen3.6-MoE: Qwen3.5, with Qwen2-MoE's experts in every layer."""

from functools import partial

from predictor.graph.config import Config
from predictor.graph.family import Family
from predictor.graph.graph import Graph
from predictor.graph.weights import Weights
from predictor.models import qwen2_moe, qwen3_5, qwen3_5_gguf
from predictor.ops.program import Value


def feed_forward(g: Graph, config: Config, layer: Weights, x: Value) -> Value:
    """x plus the branch."""
    norm = qwen3_5.norm(config, layer["post_attention_layernorm"])
    return qwen2_moe.mixture(g, config, layer["mlp"], x, norm, has_shared=True, renormalises=True)


FAMILY = Family(
    name="Qwen3.5-MoE",
    model_type="qwen3_5_moe_text",
    architecture="Qwen3_5MoeForCausalLM",
    build=partial(qwen3_5.build, feed_forward=feed_forward),
    gguf=qwen3_5_gguf.MOE,
    tokenizer_class="Qwen3_5Tokenizer",
    defaults=qwen3_5.DEFAULTS
    | {
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    rope_style=qwen3_5.ROPE_STYLE,
)
