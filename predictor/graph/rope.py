"""RoPE's frequencies, under each kind of scaling."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from predictor.checkpoints.head_order import rope_order
from predictor.errors import PredictorError
from predictor.graph.config_values import MAX_CONTEXT, invalid, positive, size, switch, unsupported

Settings: TypeAlias = Mapping[str, Any]
Floats: TypeAlias = NDArray[np.floating[Any]]

_OTHER_MATHS = ("mrope_section", "llama_4_scaling_beta", "short_mscale", "long_mscale")
_UNSCALED_KEYS = ("rope_theta", "partial_rotary_factor", *_OTHER_MATHS)


@dataclass(frozen=True, kw_only=True)
class RopeStyle:
    """What a family's code does with the settings that all share."""

    is_interleaved: bool = False  # it turns neighbours, and not values half a head apart
    may_be_partial: bool = False  # it heeds partial_rotary_factor
    has_sections: bool = False  # mRoPE, for images; for text it equals plain RoPE
    by_layer_type: bool = False  # its sliding layers have their own, and no scaling extends its context
    kinds: Mapping[str, str] = field(default_factory=dict)  # older names of scalings


@dataclass(frozen=True)
class Rope:
    kind: str
    frequencies: tuple[float, ...]  # radians per position, for each pair of a head's values
    context_length: int  # more than max_position_embeddings, where the scaling is meant to extend that
    magnitude: float = 1.0  # multiplies the values that it turns
    head_order: tuple[int, ...] | None = None  # where the pairs are not stored half a head apart
    # LongRoPE turns all of a text by these once it is longer than `short_length`.
    long_frequencies: tuple[float, ...] | None = None
    short_length: int | None = None


def parse_rope(raw: Settings, head_dim: int, context_length: int, style: RopeStyle) -> Rope:
    key, settings = _gather(raw, context_length, style)
    kind = _kind(settings) or "default"
    kind = style.kinds.get(kind, kind) if isinstance(kind, str) else kind
    if not isinstance(kind, str) or kind not in _SCALINGS:
        raise PredictorError(
            f"config.json sets the RoPE type {kind!r:.60} in {key}, which is not supported; "
            "use a model with one of: default, linear, llama3, yarn, longrope"
        )
    share = positive(settings, "partial_rotary_factor", default=1.0)
    pairs = int(head_dim * min(share, 1)) // 2
    if share != 1 and not (style.may_be_partial and share < 1 and 0 < 2 * pairs == int(head_dim * share)):
        raise unsupported("partial_rotary_factor", share)
    if kind in ("yarn", "longrope"):
        settings = {"factor": context_length / _original_context(settings), **settings}
    plain = _plain_frequencies(positive(settings, "rope_theta"), 2 * pairs)

    def padded(frequencies: Floats) -> tuple[float, ...]:
        return (*np.asarray(frequencies, np.float32).tolist(), *[0.0] * (head_dim // 2 - pairs))

    if kind in ("linear", "ntk", "yarn") and not style.by_layer_type:
        reach = _original_context(settings) * positive(settings, "factor")
        context_length = max(context_length, int(min(reach, MAX_CONTEXT)))
    order = rope_order(head_dim, pairs, style.is_interleaved)
    is_long = kind == "longrope"
    return Rope(
        kind,
        padded(_SCALINGS[kind](plain, settings)),
        context_length,
        float(_MAGNITUDES[kind](settings)) if kind in _MAGNITUDES else 1.0,
        None if order == tuple(range(head_dim)) else order,
        padded(_divided(plain, settings, "long_factor")) if is_long else None,
        _original_context(settings) if is_long else None,
    )


def of_layer_type(raw: Settings, layer_type: str) -> Settings:
    """The config as the layers of one type see it. transformers 4 kept the sliding layers' base by itself."""
    saved = raw.get("rope_parameters")
    if isinstance(saved, dict) and any(isinstance(value, dict) for value in saved.values()):
        saved = saved.get(layer_type)
    elif layer_type == "sliding_attention":
        saved = None
    if layer_type == "sliding_attention":
        return {"rope_parameters": saved, "rope_theta": positive(raw, "rope_local_base_freq", 10000.0)}
    return {**raw, "rope_parameters": saved}


def _kind(settings: Settings) -> Any:
    return settings.get("rope_type") or settings.get("type")


def _nested(raw: Settings, key: str) -> dict[str, Any]:
    nested = raw.get(key) or {}
    if not isinstance(nested, dict):
        raise invalid(key, nested, "an object")
    if any(isinstance(value, dict) for value in nested.values()):
        raise unsupported(f"{key} by layer type", list(nested))
    return {name: value for name, value in nested.items() if value is not None}


def _gather(raw: Settings, context_length: int, style: RopeStyle) -> tuple[str, Settings]:
    """The key that holds the scaling, and all of RoPE's settings, wherever their writer put them."""
    # transformers 4 wrote rope_theta beside rope_scaling; 5 puts all of it in rope_parameters.
    key = "rope_scaling" if raw.get("rope_scaling") else "rope_parameters"
    saved, added = _nested(raw, "rope_parameters"), _nested(raw, "rope_scaling")
    # Model cards have users add rope_scaling to either. It replaces another scaling, and nothing more.
    if _kind(added) not in (None, _kind(saved)):
        saved = {name: value for name, value in saved.items() if name in _UNSCALED_KEYS}
    nested = saved | added
    for other in _OTHER_MATHS:
        if nested.get(other) and not (other == "mrope_section" and style.has_sections):
            raise unsupported(other, nested[other])
    settings = {
        "rope_theta": positive(raw, "rope_theta", default=10000.0),
        "original_max_position_embeddings": context_length,
        "partial_rotary_factor": raw.get("partial_rotary_factor"),
        **nested,
    }
    if raw.get("original_max_position_embeddings") is not None:
        settings["original_max_position_embeddings"] = raw["original_max_position_embeddings"]
    # PaddleNLP's own pair of keys, which it too puts second.
    if raw.get("rope_scaling_type") and _kind(nested) in (None, "default"):
        key, factor = "rope_scaling_type", positive(raw, "rope_scaling_factor", default=1.0)
        settings |= {"rope_type": raw[key], "factor": factor}
    return key, settings


def _plain_frequencies(theta: float, head_dim: int) -> Floats:
    # Rounded to float32 where transformers rounds, since a position multiplies any difference.
    # The power is taken in float64 so that it does not depend on the CPU's vector library.
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    powers = float(np.float32(theta)) ** exponents.astype(np.float64)
    return np.reciprocal(powers.astype(np.float32))


def _original_context(settings: Settings) -> int:
    return size(settings, "original_max_position_embeddings", MAX_CONTEXT)


def _blend(plain: Floats, settings: Settings, kept: Floats) -> Floats:
    """Pairs that turn often within the original context keep their speed, and those that turn seldom are
    slowed by the whole factor. `kept` runs from 1 to 0 between them."""
    return np.asarray((1 - kept) * plain / positive(settings, "factor") + kept * plain)


def _llama3(plain: Floats, settings: Settings) -> Floats:
    low, high = positive(settings, "low_freq_factor"), positive(settings, "high_freq_factor")
    if high <= low:
        raise invalid("high_freq_factor", high, f"above low_freq_factor ({low})")
    turns = _original_context(settings) / (2 * math.pi / plain)
    return _blend(plain, settings, np.clip((turns - low) / (high - low), 0, 1))


def _yarn(plain: Floats, settings: Settings) -> Floats:
    theta, pairs = positive(settings, "rope_theta"), len(plain)
    if theta <= 1:
        raise invalid("rope_theta", theta, "above 1")

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(_original_context(settings) / (2 * math.pi * times), theta)

    first = pair_that_turns(positive(settings, "beta_fast", default=32))
    last = pair_that_turns(positive(settings, "beta_slow", default=1))
    if switch(settings, "truncate", default=True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = (np.arange(pairs, dtype=np.float32) - first) / (last - first or 0.001)
    return _blend(plain, settings, 1 - np.clip(slowed, 0, 1))


def _yarn_magnitude(settings: Settings) -> float:
    """What YaRN multiplies queries by, and keys too."""
    growth = 0.1 * math.log(max(positive(settings, "factor"), 1))
    usual = 1 + growth
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        usual = (1 + growth * positive(settings, "mscale")) / (
            1 + growth * positive(settings, "mscale_all_dim")
        )
    return positive(settings, "attention_factor", default=usual)


def _ntk(plain: Floats, settings: Settings) -> Floats:
    """PaddleNLP's: a larger base, which slows the last pair by the whole factor and the first not at all."""
    return np.asarray(plain / np.geomspace(1, positive(settings, "factor"), len(plain)), np.float32)


def _divided(plain: Floats, settings: Settings, key: str) -> Floats:
    divisors = settings.get(key)
    if not isinstance(divisors, list | tuple) or len(divisors) != len(plain):
        raise invalid(key, divisors, f"a list of {len(plain)} numbers, one for each pair that turns")
    checked = [positive({key: value}, key) for value in divisors]
    return np.asarray(plain / np.array(checked, np.float32), np.float32)


def _longrope_magnitude(settings: Settings) -> float:
    growth = math.log(max(positive(settings, "factor"), 1), max(_original_context(settings), 2))
    return positive(settings, "attention_factor", default=math.sqrt(1 + growth))


_SCALINGS: dict[str, Callable[[Floats, Settings], Floats]] = {
    "default": lambda plain, settings: plain,
    "linear": lambda plain, settings: plain / positive(settings, "factor"),
    "llama3": _llama3,
    "yarn": _yarn,
    "ntk": _ntk,
    "longrope": lambda plain, settings: _divided(plain, settings, "short_factor"),
    # A GGUF file holds the outcome of llama3 scaling in place of its parameters.
    "divisors": lambda plain, settings: _divided(plain, settings, "divisors"),
}
_MAGNITUDES = {"yarn": _yarn_magnitude, "longrope": _longrope_magnitude}
