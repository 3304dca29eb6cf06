"""config.json, as a family's file reads it. A value is checked when it is read."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from predictor.graph.config_values import MAX_CONTEXT, invalid, positive, size, switch, unsupported
from predictor.graph.rope import Rope, parse_rope

_MAX_WIDTH = 2**24  # vocabulary, hidden and intermediate sizes
_MAX_COUNT = 2**12  # layers and heads
_MAX_HEAD_DIM = 512  # what the attention instruction takes

# Settings that change the maths. If a family's file reads one, it is that file's to heed. Otherwise it must
# be absent, null or one of these.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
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


class Config:
    """The properties are the keys that most families share, with transformers' defaults."""

    def __init__(self, raw: Mapping[str, Any]) -> None:
        self._raw = raw
        self._read: set[str] = set()

    def get(self, key: str) -> Any:
        """Unchecked. None if it is absent."""
        return self._reading(key).get(key)

    def size(self, key: str, default: int | None = None, *, least: int = 1, most: int = _MAX_WIDTH) -> int:
        """A whole number. Without a default it must be there."""
        return size(self._reading(key), key, most, default, least)

    def positive(self, key: str, default: float | None = None) -> float:
        """A number above 0. Without a default it must be there."""
        return positive(self._reading(key), key, default)

    def switch(self, key: str, default: bool = False) -> bool:
        """True or false."""
        return switch(self._reading(key), key, default)

    @cached_property
    def vocab_size(self) -> int:
        return self.size("vocab_size")

    @cached_property
    def hidden_size(self) -> int:
        return self.size("hidden_size")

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
        return parse_rope(
            self._raw, self.head_dim, self.size("max_position_embeddings", 2048, most=MAX_CONTEXT)
        )

    @cached_property
    def context_length(self) -> int:
        return self.rope.context_length

    @cached_property
    def no_rope(self) -> Rope:
        """For a layer without positions: it turns nothing."""
        return replace(self.rope, frequencies=(0.0,) * (self.head_dim // 2), score_scale=1.0)

    def window(self, layer: int, is_on: bool = True, first_layer: str | None = None) -> int:
        """`sliding_window` if it applies to the layer, and otherwise 0.

        Without `layer_types`, it applies to all layers, or to those from the number under the key
        `first_layer`.
        """
        types = self._layer_types
        window = self.size("sliding_window", most=MAX_CONTEXT) if self.get("sliding_window") and is_on else 0
        if not window and types and types[layer] == "sliding_attention":
            raise invalid("layer_types", types, "all full_attention, since no sliding_window is in use")
        if types:
            return window if types[layer] == "sliding_attention" else 0
        first = self.size(first_layer, least=0, most=_MAX_COUNT) if window and first_layer else 0
        return window if layer >= first else 0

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
        if other := [kind for kind in types if kind not in _LAYER_TYPES]:
            raise unsupported("layer_types", other[0])
        return types

    def _reading(self, key: str) -> Mapping[str, Any]:
        self._read.add(key)
        return self._raw
