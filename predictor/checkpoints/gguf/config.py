"""A GGUF model's metadata in the form of a config.json."""

from typing import Any

from predictor.checkpoints.families import gguf_families
from predictor.checkpoints.files import adapter_as_model
from predictor.checkpoints.gguf.file import GgufFile
from predictor.errors import PredictorError

ROTARY_DIVISORS = "rope_freqs.weight"

# Keys follow the architecture's name and a dot. One that is neither read below nor listed here is refused.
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


def _architecture(file: GgufFile) -> str:
    kind, architecture = file.metadata.get("general.type"), file.metadata.get("general.architecture")
    if kind == "adapter":
        raise adapter_as_model(file.path)
    if kind in ("mmproj", "clip-vision") or architecture == "clip":
        raise PredictorError(
            f"{file.path} is a projector for images or sound (mmproj); give the language model's own file"
        )
    if not isinstance(architecture, str) or architecture not in gguf_families():
        raise PredictorError(
            f"{file.path} has the architecture {architecture!r:.60}, which is not supported; "
            f"use a GGUF file of: {', '.join(gguf_families())}"
        )
    return architecture


class _Settings:
    """The architecture's own keys. Reading one takes it out, so what is left was not understood."""

    def __init__(self, file: GgufFile, architecture: str) -> None:
        self._path, self._prefix = file.path, f"{architecture}."
        self._left = {
            key: value
            for key, value in file.metadata.items()
            if key.startswith((self._prefix, _ROTATED_WEIGHTS))
        }

    def take(self, key: str, default: Any = None) -> Any:
        return self._left.pop(self._prefix + key, default)

    def require(self, key: str, default: Any = None) -> Any:
        if (value := self.take(key, default)) is None:
            raise PredictorError(f"{self._path} lacks {self._prefix}{key}; convert or download it again")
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
        for key, value in self._left.items():
            raise self.unsupported(key, value, prefix="")

    def unsupported(self, key: str, value: object, prefix: str | None = None) -> PredictorError:
        name = (self._prefix if prefix is None else prefix) + key
        return PredictorError(
            f"{self._path} sets {name!r:.100} to {value!r:.60}, which is not supported; "
            "use a model without that setting"
        )


def read_config(file: GgufFile) -> dict[str, Any]:
    architecture = _architecture(file)
    settings, kin = _Settings(file, architecture), gguf_families()[architecture]
    for key, neutral in _NEUTRAL_VALUES.items():
        settings.expect(key, neutral)
    for key in _DESCRIPTIVE:
        settings.take(key)
    hidden_size, heads = settings.size("embedding_length"), settings.size("attention.head_count")
    head_dim = settings.size("attention.key_length", hidden_size // heads)
    settings.expect("attention.value_length", head_dim)
    settings.expect("rope.dimension_count", head_dim)
    context = settings.size("context_length")
    config = {
        "model_type": kin[0].model_type,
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
        "rope_parameters": _rotary(file, settings, head_dim, context),
    }
    window = settings.take("attention.sliding_window", 0)
    if window != 0 and not (type(window) is int and window >= context):
        # Where only some of a family's layers slide, the file omits which.
        sliding = next((family for family in kin if family.sliding_layers == "all"), None)
        if sliding is None:
            raise settings.unsupported("attention.sliding_window", window)
        config |= {"model_type": sliding.model_type, "sliding_window": window}
    else:
        config["sliding_window"] = None  # or else the family's default would apply
    settings.refuse_the_rest()
    return config


def _rotary(file: GgufFile, settings: _Settings, head_dim: int, context: int) -> dict[str, Any]:
    rotary = {"rope_type": "default", "rope_theta": settings.take("rope.freq_base", 10000.0)}
    kind = settings.take("rope.scaling.type", "linear")
    factor = settings.take("rope.scaling.factor", settings.take("rope.scale_linear")) or 1.0
    original_context = settings.take("rope.scaling.original_context_length") or context
    if kind not in ("none", "linear", "yarn"):
        raise settings.unsupported("rope.scaling.type", kind)
    is_scaled = kind != "none" and factor != 1
    if ROTARY_DIVISORS in file:
        if is_scaled:
            raise settings.unsupported("rope.scaling.factor", factor)
        if file.shape(ROTARY_DIVISORS) != (head_dim // 2,):
            raise PredictorError(
                f"{ROTARY_DIVISORS} in {file.path} does not have {head_dim // 2} values; download it again"
            )
        return rotary | {"rope_type": "divisors", "divisors": file.read(ROTARY_DIVISORS).tolist()}
    if is_scaled:
        rotary |= {"rope_type": kind, "factor": factor, "original_max_position_embeddings": original_context}
    return rotary
