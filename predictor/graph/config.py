"""config.json, as a family's file reads it. A value is checked when it is read."""

import copy
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from predictor.errors import PredictorError
from predictor.graph.config_values import MAX_CONTEXT, invalid, positive, size, switch, unsupported
from predictor.graph.rope import Rope, RopeStyle, of_layer_type, parse_rope

_MAX_WIDTH = 2**24  # vocabulary and intermediate sizes
_MAX_HIDDEN_SIZE = 2**16  # a layer may list that many columns, before any tensor's shape is checked
_MAX_COUNT = 2**12  # layers and heads
_MAX_HEAD_DIM, _MAX_EXPERTS = 512, 1024  # what the instructions take

# Settings that change the maths. If a family's file reads one, it is that file's to heed. Otherwise it must
# be absent, null or one of these.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "bias": (False,),
    "use_bidirectional_attention": (False,),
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


class Config:
    """The properties are the keys that most families share, with transformers' defaults."""

    def __init__(self, raw: Mapping[str, Any], aliases: Mapping[str, str], rope_style: RopeStyle) -> None:
        self._raw, self._aliases, self._rope_style = raw, aliases, rope_style
        self._read: set[str] = set()
        self._known_types: tuple[str, ...] = _LAYER_TYPES

    def get(self, key: str) -> Any:
        """Unchecked. None if it is absent."""
        return self._raw.get(self._reading(key))

    def size(self, key: str, default: int | None = None, *, least: int = 1, most: int = _MAX_WIDTH) -> int:
        """A whole number. Without a default it must be there."""
        return size(self._raw, self._reading(key), most, default, least)

    def positive(self, key: str, default: float | None = None) -> float:
        """A number above 0. Without a default it must be there."""
        return positive(self._raw, self._reading(key), default)

    def switch(self, key: str, default: bool = False) -> bool:
        """True or false."""
        return switch(self._raw, self._reading(key), default)

    def expect(self, key: str, *values: object) -> None:
        """Refuses any other value than these. It may be absent."""
        if self.get(key) not in (None, *values):
            raise unsupported(key, self.get(key))

    def experts(self, key: str, chosen_key: str = "num_experts_per_tok") -> tuple[int, int]:
        """How many there are, and how many a token goes to."""
        count = self.size(key, least=2, most=_MAX_EXPERTS)
        return count, self.size(chosen_key, most=count)

    def with_norm_eps(self, epsilon: float) -> "Config":
        changed = copy.copy(self)
        changed.norm_eps = epsilon
        return changed

    @cached_property
    def vocab_size(self) -> int:
        return self.size("vocab_size")

    @cached_property
    def hidden_size(self) -> int:
        return self.size("hidden_size", most=_MAX_HIDDEN_SIZE)

    @cached_property
    def intermediate_size(self) -> int:
        return self.size("intermediate_size")

    @cached_property
    def num_layers(self) -> int:
        return self.size("num_hidden_layers", most=_MAX_COUNT)

    @cached_property
    def num_heads(self) -> int:
        return self.size("num_attention_heads", most=_MAX_COUNT)

    @cached_property
    def num_kv_heads(self) -> int:
        count = self.size("num_key_value_heads", self.num_heads, most=_MAX_COUNT)
        if self.num_heads % count:
            raise invalid(
                "num_key_value_heads", count, f"a divisor of num_attention_heads ({self.num_heads})"
            )
        return count

    @cached_property
    def head_dim(self) -> int:
        if self.get("head_dim") is None and self.hidden_size % self.num_heads:
            raise invalid(
                "hidden_size", self.hidden_size, f"a multiple of num_attention_heads ({self.num_heads})"
            )
        head_dim = self.size("head_dim", self.hidden_size // self.num_heads, most=_MAX_HEAD_DIM)
        if head_dim % 2:
            raise invalid("head_dim", head_dim, "even")
        return head_dim

    @cached_property
    def norm_eps(self) -> float:
        return self.positive("rms_norm_eps", 1e-6)

    @cached_property
    def tied_embeddings(self) -> bool:
        return self.switch("tie_word_embeddings")

    @cached_property
    def rope(self) -> Rope:
        return self._parse_rope("full_attention")

    @cached_property
    def sliding_rope(self) -> Rope:
        rope = self._parse_rope("sliding_attention")
        if rope.short_length not in (None, self.rope.short_length):  # the engine switches at one length
            raise unsupported("the sliding layers' RoPE type", rope.kind)
        return rope

    @cached_property
    def context_length(self) -> int:
        return self.rope.context_length

    @cached_property
    def no_rope(self) -> Rope:
        """For a layer without positions: it turns nothing."""
        return Rope("none", (0.0,) * (self.head_dim // 2), self.context_length)

    def window(self, layer: int, is_on: bool = True, by_default: bool = True) -> int:
        """`sliding_window` if it applies to the layer, and otherwise 0.

        Without `layer_types`, it applies if `by_default`.
        """
        types = self._layer_types
        window = self.size("sliding_window", most=MAX_CONTEXT) if self.get("sliding_window") and is_on else 0
        if not window and types and types[layer] == "sliding_attention":
            raise invalid("layer_types", types, "all full_attention, since no sliding_window is in use")
        if types:
            return window if types[layer] == "sliding_attention" else 0
        return window if by_default else 0

    def recurrent_layers(self, kind: str, by_default: Callable[[int], bool]) -> list[bool]:
        """For each layer, whether `layer_types` gives it this kind, or without that key, `by_default`."""
        self._known_types = ("full_attention", kind)
        types = self._layer_types
        recurs = [own == kind for own in types] if types else [*map(by_default, range(self.num_layers))]
        if all(recurs):
            raise PredictorError(
                "config.json has no attention layer, which is not supported; use a model with at least one"
            )
        return recurs

    def refuse_unread(self) -> None:
        """Once a family's file has run: what it would compute wrongly is refused by name."""
        for key, neutral in _NEUTRAL_VALUES.items():
            if key not in self._read and self._raw.get(key) not in (None, *neutral):
                raise unsupported(key, self._raw[key])
        if "sliding_window" not in self._read:
            is_on = self.switch("use_sliding_window", default=True)
            window = max(self.window(layer, is_on) for layer in range(self.num_layers))
            if 0 < window < self.context_length:
                raise unsupported("sliding_window", window)

    @cached_property
    def _layer_types(self) -> list[str] | None:
        if (types := self.get("layer_types")) is None:
            return None
        if not isinstance(types, list) or len(types) != self.num_layers:
            raise invalid("layer_types", types, f"a list of {self.num_layers} types, one for each layer")
        if other := [kind for kind in types if kind not in self._known_types]:
            raise unsupported("layer_types", other[0])
        return types

    def _parse_rope(self, layer_type: str) -> Rope:
        style, context = self._rope_style, self.size("max_position_embeddings", 2048, most=MAX_CONTEXT)
        raw = of_layer_type(self._raw, layer_type) if style.by_layer_type else self._raw
        return parse_rope(raw, self.head_dim, context, style)

    def _reading(self, key: str) -> str:
        """The key as this config spells it."""
        self._read.add(key)
        return self._aliases.get(key, key) if self._raw.get(key) is None else key
