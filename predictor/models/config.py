"""config.json, checked and reduced to what the decoder needs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from predictor.checkpoints.families import Family, find_family
from predictor.errors import PredictorError
from predictor.models.config_values import MAX_CONTEXT, invalid, positive, size, switch, unsupported
from predictor.models.rotary import Rotary, parse_rotary

_MAX_WIDTH = 2**24  # vocabulary, hidden and intermediate sizes
_MAX_COUNT = 2**12  # layers, heads and the size of a head
_MAX_HEAD_DIM = 512  # what the attention ops take

# Settings that change the maths, each with the values that we implement. Absent or null is the first.
_SUPPORTED_VALUES: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "mlp_bias": (False,),
    "bias": (False,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "use_mrope": (False,),
    "is_causal": (True,),
    "alibi": (False,),
    "use_long_sequence_strategies": (False,),
    "attention_chunk_size": (),
    "dual_chunk_attention_config": (),
    "per_layer_config": ({},),
    "clip_qkv": (),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
}
_LAYER_TYPES = ("full_attention", "sliding_attention")


@dataclass(frozen=True)
class ModelConfig:
    family: Family
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    context_length: int
    tied_embeddings: bool
    rotary: Rotary
    windows: tuple[int, ...]  # for each layer, how many positions a token sees, itself included; 0 is all

    def rotary_frequencies(self) -> NDArray[np.float32]:
        """Radians per position for each pair of a head's values: [head_dim / 2]."""
        return np.array(self.rotary.frequencies, np.float32)


def parse_config(raw: Mapping[str, Any]) -> ModelConfig:
    """Check a config.json. What the decoder would compute wrongly is refused by name."""
    family = find_family(raw)
    if raw.get("max_position_embeddings") is None and raw.get("seq_length") is not None:  # PaddleNLP's
        raw = {**raw, "max_position_embeddings": size(raw, "seq_length", MAX_CONTEXT)}
    raw = {**family.defaults, **raw}
    _refuse_other_maths(raw, family)
    hidden_size = size(raw, "hidden_size", _MAX_WIDTH)
    num_layers = size(raw, "num_hidden_layers", _MAX_COUNT)
    num_heads = size(raw, "num_attention_heads", _MAX_COUNT)
    num_kv_heads = size(raw, "num_key_value_heads", _MAX_COUNT, default=num_heads)
    if num_heads % num_kv_heads:
        raise invalid("num_key_value_heads", num_kv_heads, f"a divisor of num_attention_heads ({num_heads})")
    if raw.get("head_dim") is None and hidden_size % num_heads:
        raise invalid("hidden_size", hidden_size, f"a multiple of num_attention_heads ({num_heads})")
    head_dim = size(raw, "head_dim", _MAX_HEAD_DIM, default=hidden_size // num_heads)
    if head_dim % 2:
        raise invalid("head_dim", head_dim, "even")
    rotary = parse_rotary(raw, head_dim, size(raw, "max_position_embeddings", MAX_CONTEXT, default=2048))
    if rotary.score_scale != 1 and not family.head_norms:  # the query norm is where the scale goes
        raise PredictorError(
            f"config.json sets the rotary type {rotary.kind!r}, which is not supported for {family.name}; "
            "remove that scaling to run with the model's original context"
        )
    return ModelConfig(
        family=family,
        vocab_size=size(raw, "vocab_size", _MAX_WIDTH),
        hidden_size=hidden_size,
        intermediate_size=size(raw, "intermediate_size", _MAX_WIDTH),
        num_layers=num_layers,
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        norm_eps=positive(raw, "rms_norm_eps", default=1e-6),
        context_length=rotary.context_length,
        tied_embeddings=switch(raw, "tie_word_embeddings"),
        rotary=rotary,
        windows=_parse_windows(raw, family, num_layers, rotary.context_length),
    )


def _refuse_other_maths(raw: Mapping[str, Any], family: Family) -> None:
    for key, supported in _SUPPORTED_VALUES.items():
        if raw.get(key) is not None and raw[key] not in supported:
            raise unsupported(key, raw[key])
    # Elsewhere it gives the attention's output a bias too. PaddleNLP writes it for Qwen2, to no effect.
    if raw.get("attention_bias") and not family.qkv_bias:
        raise unsupported("attention_bias", raw["attention_bias"])
    for key in ("quantization_config", "quantization"):
        if raw.get(key):
            raise PredictorError(
                f"config.json has {key}, and checkpoints quantized that way are not supported; "
                "use the model's float32, bfloat16 or float16 weights, or a GGUF file"
            )


def _parse_windows(raw: Mapping[str, Any], family: Family, layers: int, context: int) -> tuple[int, ...]:
    types = raw.get("layer_types")
    if types is not None:
        if not isinstance(types, list) or len(types) != layers:
            raise invalid("layer_types", types, f"a list of {layers} types, one for each layer")
        if other := [kind for kind in types if kind not in _LAYER_TYPES]:
            raise unsupported("layer_types", other[0])
    switched_on = family.sliding_layers == "all" or switch(
        raw, "use_sliding_window", default=family.sliding_layers == "none"
    )
    window = size(raw, "sliding_window", MAX_CONTEXT) if switched_on and raw.get("sliding_window") else 0
    if not window and "sliding_attention" in (types or ()):
        raise invalid("layer_types", types, "all full_attention, since no sliding_window is in use")
    if not 0 < window < context:
        return (0,) * layers
    if family.sliding_layers == "none":
        raise unsupported("sliding_window", window)
    if types is not None:
        return tuple(window if kind == "sliding_attention" else 0 for kind in types)
    first = size(raw, "max_window_layers", _MAX_COUNT, least=0) if family.sliding_layers == "upper" else 0
    return tuple(window if index >= first else 0 for index in range(layers))
