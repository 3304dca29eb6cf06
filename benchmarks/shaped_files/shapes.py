"""The models' sizes, and the settings and tensors that follow from them, under GGUF's names."""

from collections.abc import Iterator
from typing import NamedTuple

_ATTENTION_INTERVAL, _TAPS, _STATE_SIZE = 4, 4, 128  # of every Qwen3.5


class Shape(NamedTuple):
    """A Qwen3.5, or without `value_heads` a Qwen3."""

    mix: str  # of kinds of blocks, as llama-quantize names it
    vocabulary: int
    layers: int
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    head_dim: int
    is_tied: bool
    key_heads: int = 0
    value_heads: int = 0
    mtp_layers: int = 0

    @property
    def architecture(self) -> str:
        return "qwen35" if self.value_heads else "qwen3"


MODELS = {
    "Bonsai-27B": Shape("Q1_0", 248320, 64, 5120, 17408, 24, 4, 256, False, 16, 48),
    "Qwen3.5-0.8B": Shape("Q4_K_M", 248320, 24, 1024, 3584, 8, 2, 256, True, 16, 16),
    "Qwen3.5-2B": Shape("Q4_K_M", 248320, 24, 2048, 6144, 8, 2, 256, True, 16, 16),
    "Qwen3-1.7B": Shape("Q4_K_M", 151936, 28, 2048, 6144, 16, 8, 128, True),
}


def settings(shape: Shape) -> dict[str, object]:
    """Without the architecture's name before each key."""
    shared = {
        "block_count": shape.layers + shape.mtp_layers,
        "embedding_length": shape.hidden,
        "feed_forward_length": shape.inner,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head_dim,
        "attention.value_length": shape.head_dim,
        "attention.layer_norm_rms_epsilon": 1e-6,
    }
    if not shape.value_heads:
        return {**shared, "context_length": 40960, "rope.freq_base": 1e6}
    return {
        **shared,
        "context_length": 262144,
        "rope.freq_base": 1e7,
        "rope.dimension_count": shape.head_dim // 4,
        "rope.dimension_sections": [11, 11, 10, 0],
        "full_attention_interval": _ATTENTION_INTERVAL,
        "ssm.conv_kernel": _TAPS,
        "ssm.state_size": _STATE_SIZE,
        "ssm.group_count": shape.key_heads,
        "ssm.time_step_rank": shape.value_heads,
        "ssm.inner_size": shape.value_heads * _STATE_SIZE,
        **({"nextn_predict_layers": shape.mtp_layers} if shape.mtp_layers else {}),
    }


def tensors(shape: Shape) -> Iterator[tuple[str, tuple[int, ...]]]:
    """A matrix is [outputs, inputs]."""
    if not shape.is_tied:
        yield "output.weight", (shape.vocabulary, shape.hidden)
    yield "output_norm.weight", (shape.hidden,)
    yield "token_embd.weight", (shape.vocabulary, shape.hidden)
    for layer in range(shape.layers + shape.mtp_layers):
        for name, sizes in sorted(_layer(shape, layer).items()):
            yield f"blk.{layer}.{name}", sizes


def _layer(shape: Shape, layer: int) -> dict[str, tuple[int, ...]]:
    hidden, is_mtp = shape.hidden, layer >= shape.layers
    is_recurrent = shape.value_heads and (layer + 1) % _ATTENTION_INTERVAL and not is_mtp
    own = (_delta_net(shape) if is_recurrent else _attention(shape)) | {
        "attn_norm.weight": (hidden,),
        "post_attention_norm.weight" if shape.value_heads else "ffn_norm.weight": (hidden,),
        "ffn_gate.weight": (shape.inner, hidden),
        "ffn_up.weight": (shape.inner, hidden),
        "ffn_down.weight": (hidden, shape.inner),
    }
    if is_mtp:
        own |= {f"nextn.{norm}.weight": (hidden,) for norm in ("enorm", "hnorm", "shared_head_norm")}
        own["nextn.eh_proj.weight"] = (hidden, 2 * hidden)
    return own


def _attention(shape: Shape) -> dict[str, tuple[int, ...]]:
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    return {
        "attn_q.weight": (2 * queries if shape.value_heads else queries, shape.hidden),  # with the gates
        "attn_k.weight": (keys, shape.hidden),
        "attn_v.weight": (keys, shape.hidden),
        "attn_q_norm.weight": (shape.head_dim,),
        "attn_k_norm.weight": (shape.head_dim,),
        "attn_output.weight": (shape.hidden, queries),
    }


def _delta_net(shape: Shape) -> dict[str, tuple[int, ...]]:
    values = shape.value_heads * _STATE_SIZE
    channels = 2 * shape.key_heads * _STATE_SIZE + values
    return {
        "attn_qkv.weight": (channels, shape.hidden),
        "attn_gate.weight": (values, shape.hidden),
        "ssm_alpha.weight": (shape.value_heads, shape.hidden),
        "ssm_beta.weight": (shape.value_heads, shape.hidden),
        "ssm_conv1d.weight": (channels, _TAPS),
        "ssm_a": (shape.value_heads,),
        "ssm_dt.bias": (shape.value_heads,),
        "ssm_norm.weight": (_STATE_SIZE,),
        "ssm_out.weight": (shape.hidden, values),
    }


def kinds(shape: Shape) -> dict[str, str]:
    """How each tensor is stored. Bonsai has every matrix in Q1_0, its two tables too."""
    usual = shape.mix.removesuffix("_M")
    chosen = {name: usual if len(own) > 1 and "conv" not in name else "F32" for name, own in tensors(shape)}
    if shape.mix != "Q4_K_M":
        return chosen
    # llama-quantize gives six bits to the output layer, and to these in the first and last eighth of the
    # layers and in every third between.
    chosen["token_embd.weight" if shape.is_tied else "output.weight"] = "Q6_K"
    count = shape.layers + shape.mtp_layers
    for layer in range(count):
        if layer < count // 8 or layer >= 7 * count // 8 or (layer - count // 8) % 3 == 2:
            names = (f"blk.{layer}.{module}.weight" for module in ("attn_v", "attn_qkv", "ffn_down"))
            chosen |= {name: "Q6_K" for name in names if name in chosen}
    return chosen
