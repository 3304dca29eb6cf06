"""LFM2: Qwen3's layers, in most of which a short gated convolution takes the place of attention."""

from typing import Any

from predictor.checkpoints.gguf.config import GgufSettings, usual_config
from predictor.checkpoints.gguf.naming import GgufNaming
from predictor.graph.config import Config
from predictor.graph.config_values import invalid
from predictor.graph.family import Family
from predictor.graph.graph import MOST_TAPS, Graph
from predictor.graph.weights import Weights
from predictor.models import llama, qwen3
from predictor.ops.operands import round_up
from predictor.ops.program import Value

_RENAMES = {
    r"^model\.embedding_norm\.": "model.norm.",
    r"\.operator_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
    r"\.self_attn\.([qk])_layernorm\.": r".self_attn.\1_norm.",
    r"\.self_attn\.out_proj\.": ".self_attn.o_proj.",
    r"\.feed_forward\.w1\.": ".mlp.gate_proj.",
    r"\.feed_forward\.w3\.": ".mlp.up_proj.",
    r"\.feed_forward\.w2\.": ".mlp.down_proj.",
}
_GGUF_MODULES = {
    "token_embd_norm": "model.norm",
    **{f"blk.N.shortconv.{own}": f"model.layers.N.conv.{own}" for own in ("in_proj", "conv", "out_proj")},
}


def convolve(g: Graph, config: Config, layer: Weights, x: Value) -> Value:
    """x + out_proj(C * conv(B * u)), where in_proj gives B, C and u."""
    own, width, bias = layer["conv"], x.width, config.switch("conv_bias")
    norm = layer["input_layernorm"].rms_norm(config.norm_eps)
    projected = g.linear(x, own["in_proj"].matrix(3 * width), norm=norm, bias=bias)
    b, c, u = (g.columns(projected, range(part * width, (part + 1) * width)) for part in range(3))
    taps = config.size("conv_L_cache", least=2, most=MOST_TAPS)
    mixed = g.convolution(g.multiply(b, u), own["conv"].kernel(width, taps), taps)
    mixed = g.add(mixed, own["conv.bias"].vector(width)) if bias else mixed
    return g.linear(g.multiply(c, mixed), own["out_proj"].matrix(width), bias=bias, add=x)


def inner_width(config: Config) -> int:
    width = config.size("block_ff_dim") if config.get("block_ff_dim") else config.intermediate_size
    if not config.switch("block_auto_adjust_ff_dim"):
        return width
    width = max(2 * width // 3, 1)
    if config.get("block_ffn_dim_multiplier") is None:
        return width
    scaled = int(config.positive("block_ffn_dim_multiplier") * width)
    return round_up(max(scaled, 1), config.size("block_multiple_of"))


def build(g: Graph, config: Config, w: Weights) -> None:
    listed = config.get("full_attn_idxs")
    if listed is not None and not isinstance(listed, list):
        raise invalid("full_attn_idxs", listed, "a list of layers")
    convolves = config.recurrent_layers("conv", lambda layer: listed is not None and layer not in listed)

    def run_layer(g: Graph, config: Config, layer: Weights, x: Value) -> Value:
        if convolves[layer.layer]:
            x = convolve(g, config, layer, x)
        else:
            heads = qwen3.attend(g, config, layer, x, window=lambda config, layer: 0)
            x = g.linear(heads, layer["self_attn.o_proj"].matrix(x.width), add=x)
        norm = layer["post_attention_layernorm"].rms_norm(config.norm_eps)
        return llama.swiglu(g, layer["mlp"], x, norm, inner_width(config))

    llama.stack(g, config, w, run_layer, w["model.norm"].rms_norm(config.norm_eps))


def gguf_config(settings: GgufSettings) -> dict[str, Any]:
    """A layer that convolves has 0 KV heads."""
    key = "attention.head_count_kv"
    counts = settings.require(key)
    counts = counts if isinstance(counts, list) else [counts]
    if any(type(count) is not int for count in counts) or len({*counts} - {0}) > 1:
        raise settings.unsupported(key, counts)
    settings.put(key, max(counts, default=0) or 1)
    types = ["full_attention" if count else "conv" for count in counts]
    return usual_config(settings) | {
        "layer_types": None if all(counts) else types,
        "conv_L_cache": settings.size("shortconv.l_cache"),
        "block_auto_adjust_ff_dim": False,
    }


FAMILY = Family(
    name="LFM2",
    model_type="lfm2",
    architecture="Lfm2ForCausalLM",
    build=build,
    gguf=GgufNaming("lfm2", modules=_GGUF_MODULES, read_config=gguf_config),
    renames=_RENAMES,
    aliases={"rms_norm_eps": "norm_eps", "tie_word_embeddings": "tie_embedding"},
    defaults={
        "vocab_size": 65536,
        "intermediate_size": 12288,
        "num_key_value_heads": 8,
        "max_position_embeddings": 128000,
        "norm_eps": 1e-5,
        "rope_theta": 1e6,
        "tie_embedding": True,
        "conv_L_cache": 3,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 256,
    },
)
