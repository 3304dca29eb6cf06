"""Qwen2-MoE: Qwen2, with a mixture of experts, and a shared expert behind a gate."""

from functools import partial
from typing import Any

from predictor.checkpoints.gguf.config import GgufSettings, expert_config, usual_config
from predictor.checkpoints.gguf.naming import GgufNaming
from predictor.checkpoints.paddlenlp_naming import PaddleNaming
from predictor.graph.config import Config
from predictor.graph.config_values import invalid
from predictor.graph.family import Family
from predictor.graph.graph import Graph
from predictor.graph.weights import NormWeight, Weights
from predictor.models import llama, qwen2
from predictor.ops.program import Value

_PADDLENLP_DEFAULTS = {"max_position_embeddings": 8192, "rope_theta": 1e6, "sliding_window": 32768}


def attend(g: Graph, config: Config, layer: Weights, x: Value) -> Value:
    is_on = config.switch("use_sliding_window")
    slides = is_on and layer.layer % 2 == 0 and layer.layer < config.size("max_window_layers", least=0)
    qkv = llama.project_qkv(g, config, layer, x, config.switch("qkv_bias", default=True))
    return g.attention(qkv, config.num_heads, config.rope, window=config.window(layer.layer, is_on, slides))


def feed_forward(g: Graph, config: Config, layer: Weights, x: Value, has_shared: bool = True) -> Value:
    dense = config.get("mlp_only_layers") or []
    if not isinstance(dense, list):
        raise invalid("mlp_only_layers", dense, "a list of layers")
    if layer.layer in dense or (layer.layer + 1) % config.size("decoder_sparse_step", 1):
        return llama.feed_forward(g, config, layer, x)
    norm = layer["post_attention_layernorm"].rms_norm(config.norm_eps)
    return mixture(g, config, layer["mlp"], x, norm, has_shared, config.switch("norm_topk_prob"))


def mixture(
    g: Graph, config: Config, mlp: Weights, x: Value, norm: NormWeight, has_shared: bool, renormalises: bool
) -> Value:
    """x + mlp(norm(x))."""
    normed = g.norm(x, norm)
    if has_shared:
        shared, width = mlp["shared_expert"], config.size("shared_expert_intermediate_size")
        out = g.linear(
            g.linear(normed, shared.swiglu("gate_proj", "up_proj", width)),
            shared["down_proj"].matrix(x.width),
        )
        gate = g.sigmoid(g.linear(normed, mlp["shared_expert_gate"].matrix(1, keeps_type=True)))
        x = g.add(x, g.multiply(out, gate))
    sizes = *config.experts("num_experts"), config.size("moe_intermediate_size")
    return g.experts(normed, mlp, *sizes, renormalises=renormalises, add=x)


def gguf_config(settings: GgufSettings) -> dict[str, Any]:
    shared = {
        "shared_expert_intermediate_size": settings.rows("ffn_up_shexp", "expert_shared_feed_forward_length")
    }
    return usual_config(settings) | expert_config(settings, "num_experts") | shared


FAMILY = Family(
    name="Qwen2-MoE",
    model_type="qwen2_moe",
    architecture="Qwen2MoeForCausalLM",
    build=partial(llama.build, attend=attend, feed_forward=feed_forward),
    gguf=GgufNaming("qwen2moe", read_config=gguf_config),
    paddle=PaddleNaming(read_config=lambda raw: _PADDLENLP_DEFAULTS | raw),
    tokenizer_class="Qwen2Tokenizer",
    defaults=qwen2.DEFAULTS
    | {
        "num_key_value_heads": 16,
        "num_experts": 60,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408,
        "shared_expert_intermediate_size": 5632,
    },
)
