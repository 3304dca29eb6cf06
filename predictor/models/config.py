"""config.json, checked and reduced to what the decoder needs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from predictor.errors import PredictorError
from predictor.models.families import Family, find_family

_MAX_WIDTH = 2**24  # vocabulary, hidden and intermediate sizes
_MAX_COUNT = 2**12  # layers, heads and the size of a head
_MAX_HEAD_DIM = 512  # what the attention ops take
_MAX_CONTEXT = 2**31 - 1

# Settings that change the maths, each with the values that we implement. Absent or null is the first.
_SUPPORTED_VALUES: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "bias": (False,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "alibi": (False,),
    "rope_scaling_type": (),
    "use_long_sequence_strategies": (False,),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
}
_ROTARY_KINDS = ("default", "linear", "llama3")


@dataclass(frozen=True)
class Rotary:
    """The rotary base and its scaling. The last three fields matter to `llama3` only."""

    kind: str = "default"
    theta: float = 10000.0
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_context: int = 8192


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

    def rotary_frequencies(self) -> NDArray[np.float32]:
        """Radians per position for each pair of a head's values: [head_dim / 2]."""
        rotary = self.rotary
        # Rounded to float32 where transformers rounds, since a position multiplies any difference.
        # The power is taken in float64 so that it does not depend on the CPU's vector library.
        exponents = np.arange(0, self.head_dim, 2, dtype=np.float32) / np.float32(self.head_dim)
        powers = float(np.float32(rotary.theta)) ** exponents.astype(np.float64)
        plain = 1 / powers.astype(np.float32)
        if rotary.kind != "llama3":
            return np.asarray(plain / rotary.factor, dtype=np.float32)
        # Pairs that turn often within the original context keep their speed, pairs that turn seldom
        # are slowed by the whole factor, and those between are blended.
        turns = rotary.original_context / (2 * math.pi / plain)
        span = rotary.high_freq_factor - rotary.low_freq_factor
        kept = np.clip((turns - rotary.low_freq_factor) / span, 0, 1)
        return np.asarray((1 - kept) * plain / rotary.factor + kept * plain, dtype=np.float32)


def parse_config(raw: Mapping[str, Any]) -> ModelConfig:
    """Check a config.json. What the decoder would compute wrongly is refused by name."""
    family = find_family(raw)
    context_length = _size(raw, "max_position_embeddings", _MAX_CONTEXT, default=2048)
    _refuse_other_maths(raw, context_length)
    hidden_size = _size(raw, "hidden_size", _MAX_WIDTH)
    num_heads = _size(raw, "num_attention_heads", _MAX_COUNT)
    num_kv_heads = _size(raw, "num_key_value_heads", _MAX_COUNT, default=num_heads)
    if num_heads % num_kv_heads:
        raise _invalid("num_key_value_heads", num_kv_heads, f"a divisor of num_attention_heads ({num_heads})")
    if raw.get("head_dim") is None and hidden_size % num_heads:
        raise _invalid("hidden_size", hidden_size, f"a multiple of num_attention_heads ({num_heads})")
    head_dim = _size(raw, "head_dim", _MAX_HEAD_DIM, default=hidden_size // num_heads)
    if head_dim % 2:
        raise _invalid("head_dim", head_dim, "even")
    tied = raw.get("tie_word_embeddings") or False
    if not isinstance(tied, bool):
        raise _invalid("tie_word_embeddings", tied, "true or false")
    return ModelConfig(
        family=family,
        vocab_size=_size(raw, "vocab_size", _MAX_WIDTH),
        hidden_size=hidden_size,
        intermediate_size=_size(raw, "intermediate_size", _MAX_WIDTH),
        num_layers=_size(raw, "num_hidden_layers", _MAX_COUNT),
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        norm_eps=_positive(raw, "rms_norm_eps", default=1e-6),
        context_length=context_length,
        tied_embeddings=tied,
        rotary=_parse_rotary(raw, context_length),
    )


def _refuse_other_maths(raw: Mapping[str, Any], context_length: int) -> None:
    for key, supported in _SUPPORTED_VALUES.items():
        if raw.get(key) is not None and raw[key] not in supported:
            raise _unsupported(key, raw[key])
    for key in ("quantization_config", "quantization"):
        if raw.get(key):
            raise PredictorError(
                f"config.json has {key}, and quantized checkpoints are not supported; "
                "use the model's float32, bfloat16 or float16 weights"
            )
    if raw.get("sliding_window") and raw.get("use_sliding_window") is not False:
        window = _size(raw, "sliding_window", _MAX_CONTEXT)
        if window < context_length:
            raise _unsupported("sliding_window", window)


def _parse_rotary(raw: Mapping[str, Any], context_length: int) -> Rotary:
    # transformers 4 wrote rope_theta beside rope_scaling; 5 puts all of it in rope_parameters.
    key = "rope_scaling" if raw.get("rope_scaling") else "rope_parameters"
    nested = raw.get(key) or {}
    if not isinstance(nested, dict):
        raise _invalid(key, nested, "an object")
    if any(isinstance(value, dict) for value in nested.values()):
        raise _unsupported(f"{key} by layer type", list(nested))
    if nested.get("partial_rotary_factor") not in (None, 1):
        raise _unsupported("partial_rotary_factor", nested["partial_rotary_factor"])
    kind = nested.get("rope_type") or nested.get("type") or "default"
    if kind not in _ROTARY_KINDS:
        raise PredictorError(
            f"config.json sets rope_type {kind!r} in {key}, which is not supported; "
            f"use a model with one of: {', '.join(_ROTARY_KINDS)}"
        )
    theta = _positive(nested, "rope_theta", default=_positive(raw, "rope_theta", default=10000.0))
    if kind == "default":
        return Rotary(kind, theta)
    factor = _positive(nested, "factor")
    if kind == "linear":
        return Rotary(kind, theta, factor)
    low, high = _positive(nested, "low_freq_factor"), _positive(nested, "high_freq_factor")
    if high <= low:
        raise _invalid("high_freq_factor", high, f"above low_freq_factor ({low})")
    original = _size({**nested, **raw}, "original_max_position_embeddings", _MAX_CONTEXT, context_length)
    return Rotary(kind, theta, factor, low, high, original)


def _size(settings: Mapping[str, Any], key: str, limit: int, default: int | None = None) -> int:
    value = default if settings.get(key) is None else settings[key]
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int) or not 1 <= value <= limit:
        raise _invalid(key, value, f"a whole number from 1 to {limit}")
    return value


def _positive(settings: Mapping[str, Any], key: str, default: float | None = None) -> float:
    value = default if settings.get(key) is None else settings[key]
    if isinstance(value, bool) or not isinstance(value, int | float) or not 1e-37 < value < 1e38:
        raise _invalid(key, value, "a positive number in float32's range")
    return float(value)


def _invalid(key: str, value: object, wanted: str) -> PredictorError:
    found = "missing" if value is None else f"{value!r:.60}"
    return PredictorError(f"{key} in config.json is {found}; it must be {wanted}")


def _unsupported(key: str, value: object) -> PredictorError:
    return PredictorError(
        f"config.json sets {key} to {value!r:.60}, which is not supported; use a model without that setting"
    )
