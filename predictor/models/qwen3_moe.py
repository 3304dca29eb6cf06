"""Qwen3-MoE: Qwen3, with Qwen2-MoE's experts but no shared one."""

from functools import partial
from typing import Any

from predictor.checkpoints.gguf.config import GgufSettings, expert_config, usual_config
from predictor.checkpoints.gguf.naming import GgufNaming
from predictor.graph.config import Config
from predictor.graph.family import Family
from predictor.graph.weights import Weights
from predictor.models import llama, qwen2, qwen2_moe, qwen3


def window(config: Config, layer: Weights) -> int:
    return config.window(layer.layer, config.switch("use_sliding_window"))


def gguf_config(settings: GgufSettings) -> dict[str, Any]:
    settings.expect("expert_shared_feed_forward_length", 0)
    return usual_config(settings) | expert_config(settings, "num_experts") | {"norm_topk_prob": True}


FAMILY = Family(
    name="Qwen3-MoE",
    model_type="qwen3_moe",
    architecture="Qwen3MoeForCausalLM",
    build=partial(
        llama.build,
        attend=partial(qwen3.attend, window=window),
        feed_forward=partial(qwen2_moe.feed_forward, has_shared=False),
        out_bias="attention_bias",
    ),
    gguf=GgufNaming("qwen3moe", read_config=gguf_config),
    tokenizer_class="Qwen2Tokenizer",
    defaults=qwen2.DEFAULTS
    | {
        "num_key_value_heads": 4,
        "num_local_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
    aliases={"num_experts": "num_local_experts"},
)
