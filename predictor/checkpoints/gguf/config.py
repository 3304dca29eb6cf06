"""A GGUF model's metadata in the form of a config.json."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from predictor.checkpoints.files import adapter_as_model
from predictor.errors import PredictorError

if TYPE_CHECKING:  # it needs the gguf package, and every family's file imports this one
    from predictor.checkpoints.gguf.file import GgufFile

_DIVISORS, _SHORT, _LONG = ROPE_TENSORS = (
    "rope_freqs.weight",
    "rope_factors_short.weight",
    "rope_factors_long.weight",
)

# Keys follow the architecture's name and a dot. One that a family does not read must have its value here.
_NEUTRAL_VALUES: dict[str, object] = {
    "expert_count": 0,
    "expert_used_count": 0,
    "expert_group_count": 0,
    "expert_group_used_count": 0,
    "nextn_predict_layers": 0,
    "pooling_type": 0,
    "attention.causal": True,
    "attention.max_alibi_bias": 0,
    "attention.clamp_kqv": 0,
    "rope.scaling.attn_factor": 1,
    "tensor_data_layout": "Meta AI original pth",
}
_DESCRIPTIVE = ("vocab_size", "rope.scaling.finetuned")
_ROTATED_WEIGHTS = "prism.hadamard."


def architecture_of(file: GgufFile, known: Collection[str]) -> str:
    kind, architecture = file.metadata.get("general.type"), file.metadata.get("general.architecture")
    if kind == "adapter":
        raise adapter_as_model(file.path)
    if kind in ("mmproj", "clip-vision") or architecture == "clip":
        raise PredictorError(
            f"{file.path} is a projector for images or sound (mmproj); give the language model's own file"
        )
    if not isinstance(architecture, str) or architecture not in known:
        raise PredictorError(
            f"{file.path} has the architecture {architecture!r:.60}, which is not supported; "
            f"use a GGUF file of: {', '.join(known)}"
        )
    return architecture


class GgufSettings:
    """The architecture's own keys. Reading one takes it out, so what is left was not understood."""

    def __init__(self, file: GgufFile, architecture: str) -> None:
        self.file, self._prefix = file, f"{architecture}."
        self._left = {
            key: value
            for key, value in file.metadata.items()
            if key.startswith((self._prefix, _ROTATED_WEIGHTS))
            and not key.removeprefix(self._prefix).startswith(("vision.", "mm."))
        }

    def take(self, key: str, default: Any = None) -> Any:
        return self._left.pop(self._prefix + key, default)

    def put(self, key: str, value: object) -> None:
        """In place of the file's own, for what reads the key next."""
        self._left[self._prefix + key] = value

    def require(self, key: str, default: Any = None) -> Any:
        if (value := self.take(key, default)) is None:
            raise PredictorError(f"{self.file.path} lacks {self._prefix}{key}; convert or download it again")
        return value

    def size(self, key: str, default: int | None = None) -> int:
        value = self.require(key, default)
        if type(value) is not int or value < 1:
            raise self.unsupported(key, value)
        return value

    def rows(self, module: str, key: str) -> int:
        """Of the last layer's matrix, or 0 without one. Some converters write a wrong number under `key`."""
        self.take(key)
        names = [name for name in self.file.names if name.endswith(f".{module}.weight")]
        return self.file.shape(names[-1])[0] if names else 0

    def expect(self, key: str, neutral: object) -> None:
        if (value := self.take(key, neutral)) != neutral:
            raise self.unsupported(key, value)

    def refuse_the_rest(self) -> None:
        for key, neutral in _NEUTRAL_VALUES.items():
            self.expect(key, neutral)
        for key in _DESCRIPTIVE:
            self.take(key)
        for key, value in self._left.items():
            raise self.unsupported(key, value, prefix="")

    def unsupported(self, key: str, value: object, prefix: str | None = None) -> PredictorError:
        name = (self._prefix if prefix is None else prefix) + key
        return PredictorError(
            f"{self.file.path} sets {name!r:.100} to {value!r:.60}, which is not supported; "
            "use a model without that setting"
        )


def sizes_config(settings: GgufSettings) -> dict[str, Any]:
    """From the keys that all families have."""
    hidden_size, heads = settings.size("embedding_length"), settings.size("attention.head_count")
    head_dim = settings.size("attention.key_length", hidden_size // heads)
    settings.expect("attention.value_length", head_dim)
    return {
        "vocab_size": settings.file.shape("token_embd.weight")[0],
        "hidden_size": hidden_size,
        "intermediate_size": settings.size("feed_forward_length"),
        "num_hidden_layers": settings.size("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": settings.size("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": settings.size("context_length"),
        "tie_word_embeddings": "output.weight" not in settings.file,
    }


def usual_config(settings: GgufSettings, may_be_partial: bool = False) -> dict[str, Any]:
    """From those that most have. RoPE must turn whole heads, unless it `may_be_partial`."""
    config = sizes_config(settings)
    context, window = config["max_position_embeddings"], settings.take("attention.sliding_window", 0)
    if window != 0 and not (type(window) is int and window >= context):
        raise settings.unsupported("attention.sliding_window", window)  # the file omits which layers slide
    rope = _rope(settings, config["head_dim"], context, may_be_partial)
    return config | {
        "sliding_window": None,  # or else a family's default would apply
        "attention_bias": "blk.0.attn_output.bias" in settings.file,
        "mlp_bias": "blk.0.ffn_down.bias" in settings.file,
        "rms_norm_eps": settings.require("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope,
        "original_max_position_embeddings": rope.get("original_max_position_embeddings"),
    }


def expert_config(settings: GgufSettings, count: str, chosen: str = "num_experts_per_tok") -> dict[str, Any]:
    """Under these keys of the family's config."""
    settings.take("expert_feed_forward_length")  # older files lack it
    stacks = [name for name in settings.file.names if name.endswith(".ffn_down_exps.weight")]
    inner = settings.file.shape(stacks[0] if stacks else "blk.0.ffn_down_exps.weight")[-1]
    return {
        count: settings.size("expert_count"),
        chosen: settings.size("expert_used_count"),
        "moe_intermediate_size": inner,
    }


def _rope(settings: GgufSettings, head_dim: int, context: int, may_be_partial: bool) -> dict[str, Any]:
    file, turned = settings.file, settings.size("rope.dimension_count", head_dim)
    rope = {"rope_type": "default", "rope_theta": settings.take("rope.freq_base", 10000.0)}
    if turned != head_dim and not may_be_partial:
        raise settings.unsupported("rope.dimension_count", turned)
    if turned != head_dim:
        rope["partial_rotary_factor"] = (turned + 0.5) / head_dim  # the product is rounded down
    kind = settings.take("rope.scaling.type", "linear")
    factor = settings.take("rope.scaling.factor", settings.take("rope.scale_linear")) or 1.0
    original = {
        "original_max_position_embeddings": settings.take("rope.scaling.original_context_length") or context
    }
    if kind not in ("none", "linear", "yarn") and (kind != "longrope" or _LONG not in file):
        raise settings.unsupported("rope.scaling.type", kind)
    is_scaled = kind in ("linear", "yarn") and factor != 1
    if is_scaled and any(name in file for name in ROPE_TENSORS):
        raise settings.unsupported("rope.scaling.factor", factor)

    def divisors(name: str) -> Any:
        if file.shape(name) != (turned // 2,):
            raise PredictorError(
                f"{name} in {file.path} does not have {turned // 2} values; download it again"
            )
        return file.read(name).tolist()

    if _DIVISORS in file:
        return rope | {"rope_type": "divisors", "divisors": divisors(_DIVISORS)}
    if _SHORT in file or _LONG in file:
        lists = {"short_factor": divisors(_SHORT), "long_factor": divisors(_LONG)}
        magnitude = settings.take("rope.scaling.attn_factor", 1.0)
        return rope | original | lists | {"rope_type": "longrope", "attention_factor": magnitude}
    return rope | original | {"rope_type": kind, "factor": factor} if is_scaled else rope
