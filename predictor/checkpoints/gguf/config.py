"""A GGUF model's metadata in the form of a config.json."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from predictor.checkpoints.files import adapter_as_model
from predictor.errors import PredictorError

if TYPE_CHECKING:  # it needs the gguf package, and every family's file imports this one
    from predictor.checkpoints.gguf.file import GgufFile

ROPE_DIVISORS = "rope_freqs.weight"

# Keys follow the architecture's name and a dot. One that a family does not read must have its value here.
_NEUTRAL_VALUES: dict[str, object] = {
    "expert_count": 0,
    "expert_used_count": 0,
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
        }

    def take(self, key: str, default: Any = None) -> Any:
        return self._left.pop(self._prefix + key, default)

    def require(self, key: str, default: Any = None) -> Any:
        if (value := self.take(key, default)) is None:
            raise PredictorError(f"{self.file.path} lacks {self._prefix}{key}; convert or download it again")
        return value

    def size(self, key: str, default: int | None = None) -> int:
        value = self.require(key, default)
        if type(value) is not int or value < 1:
            raise self.unsupported(key, value)
        return value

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


def usual_config(settings: GgufSettings) -> dict[str, Any]:
    """From the keys that most families have."""
    file = settings.file
    hidden_size, heads = settings.size("embedding_length"), settings.size("attention.head_count")
    head_dim = settings.size("attention.key_length", hidden_size // heads)
    settings.expect("attention.value_length", head_dim)
    settings.expect("rope.dimension_count", head_dim)
    context = settings.size("context_length")
    window = settings.take("attention.sliding_window", 0)
    if window != 0 and not (type(window) is int and window >= context):
        raise settings.unsupported("attention.sliding_window", window)  # the file omits which layers slide
    return {
        "sliding_window": None,  # or else a family's default would apply
        "vocab_size": file.shape("token_embd.weight")[0],
        "hidden_size": hidden_size,
        "intermediate_size": settings.size("feed_forward_length"),
        "num_hidden_layers": settings.size("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": settings.size("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": context,
        "rms_norm_eps": settings.require("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": "output.weight" not in file,
        "rope_parameters": _rope(settings, head_dim, context),
    }


def _rope(settings: GgufSettings, head_dim: int, context: int) -> dict[str, Any]:
    file = settings.file
    rope = {"rope_type": "default", "rope_theta": settings.take("rope.freq_base", 10000.0)}
    kind = settings.take("rope.scaling.type", "linear")
    factor = settings.take("rope.scaling.factor", settings.take("rope.scale_linear")) or 1.0
    original_context = settings.take("rope.scaling.original_context_length") or context
    if kind not in ("none", "linear", "yarn"):
        raise settings.unsupported("rope.scaling.type", kind)
    is_scaled = kind != "none" and factor != 1
    if ROPE_DIVISORS in file:
        if is_scaled:
            raise settings.unsupported("rope.scaling.factor", factor)
        if file.shape(ROPE_DIVISORS) != (head_dim // 2,):
            raise PredictorError(
                f"{ROPE_DIVISORS} in {file.path} does not have {head_dim // 2} values; download it again"
            )
        return rope | {"rope_type": "divisors", "divisors": file.read(ROPE_DIVISORS).tolist()}
    if is_scaled:
        rope |= {"rope_type": kind, "factor": factor, "original_max_position_embeddings": original_context}
    return rope
