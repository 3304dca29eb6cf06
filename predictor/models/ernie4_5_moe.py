"""ERNIE 4.5 MoE: ERNIE 4.5, with experts that are chosen with a bias, and a shared expert."""

from dataclasses import replace
from functools import partial
from typing import Any

from predictor.checkpoints.gguf.config import GgufSettings, expert_config, usual_config
from predictor.checkpoints.gguf.naming import GgufNaming
from predictor.graph.config import Config
from predictor.graph.family import Family
from predictor.graph.graph import Graph
from predictor.graph.weights import Weights
from predictor.models import ernie4_5, llama
from predictor.ops.program import Value

_BAIDU_DEFAULTS = ernie4_5.BAIDU_DEFAULTS | {
    "moe_k": 2,
    "moe_num_shared_experts": 0,
    "moe_layer_start_index": 0,
    "moe_layer_interval": 2,
}


def feed_forward(g: Graph, config: Config, layer: Weights, x: Value) -> Value:
    for key in ("use_bias", "moe_group_experts", "moe_use_token_type_bias"):
        config.expect(key, False)
    config.expect("moe_gate_act", "softmax")
    first, last = config.size("moe_layer_start_index", least=0), config.size("moe_layer_end_index", least=-1)
    is_within = first <= layer.layer and (last < 0 or layer.layer <= last)
    if not is_within or (layer.layer + 1) % config.size("moe_layer_interval"):
        return llama.feed_forward(g, config, layer, x)
    mlp, normed = layer["mlp"], g.norm(x, layer["post_attention_layernorm"].rms_norm(config.norm_eps))
    (count, chosen), inner = config.experts("moe_num_experts", "moe_k"), config.size("moe_intermediate_size")
    if width := inner * config.size("moe_num_shared_experts", least=0, most=count):
        gated = g.linear(normed, mlp["shared_expert"].swiglu("gate_proj", "up_proj", width))
        x = g.linear(gated, mlp["shared_expert.down_proj"].matrix(x.width), add=x)
    bias = mlp["moe_statics.bias"].vector(count) if config.switch("moe_use_aux_free", default=True) else None
    renormalises = config.switch("moe_norm_gate_logits", default=True)
    return g.experts(normed, mlp, count, chosen, inner, renormalises=renormalises, bias=bias, add=x)


def baidu_config(raw: dict[str, Any]) -> dict[str, Any]:
    """ERNIEKit saves a dense model from this class too."""
    if not raw.get("moe_num_experts") or raw.get("use_moe") is False:
        dense = {"model_type": ernie4_5.FAMILY.model_type, "architectures": [ernie4_5.FAMILY.architecture]}
        return ernie4_5.BAIDU_DEFAULTS | raw | dense
    inner = raw.get("moe_intermediate_size") or raw.get("intermediate_size")
    return _BAIDU_DEFAULTS | raw | {"moe_intermediate_size": inner}


def gguf_config(settings: GgufSettings) -> dict[str, Any]:
    config = usual_config(settings) | expert_config(settings, "moe_num_experts", "moe_k")
    settings.take("expert_shared_count")
    shared = settings.rows("ffn_up_shexp", "expert_shared_feed_forward_length")
    return config | {
        "moe_num_shared_experts": shared // config["moe_intermediate_size"],
        "moe_layer_start_index": settings.take("leading_dense_block_count", 0),
        "moe_layer_interval": settings.require("interleave_moe_layer_step"),
    }


FAMILY = Family(
    name="ERNIE-4.5-MoE",
    model_type="ernie4_5_moe",
    architecture="Ernie4_5_MoeForCausalLM",
    build=partial(llama.build, attend=ernie4_5.attend, feed_forward=feed_forward),
    renames={
        r"\.shared_experts\.": ".shared_expert.",
        r"(\.gate)?\.moe_statics\.e_score_correction_bias": ".moe_statics.bias",
    },
    gguf=GgufNaming(
        "ernie4_5-moe",
        modules={"blk.N.exp_probs_b": "model.layers.N.mlp.moe_statics"},
        read_config=gguf_config,
    ),
    paddle=replace(ernie4_5.PADDLE, read_config=baidu_config),
    tokenizer_class="Ernie4_5_Tokenizer",
    defaults=ernie4_5.DEFAULTS
    | {
        "num_key_value_heads": 4,
        "moe_num_experts": 64,
        "moe_k": 6,
        "moe_intermediate_size": 1536,
        "moe_num_shared_experts": 2,
        "moe_layer_start_index": 1,
        "moe_layer_end_index": -1,
        "moe_layer_interval": 1,
    },
    rope_style=ernie4_5.ROPE,
)
