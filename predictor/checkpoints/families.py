"""The model families that the decoder runs, one row each. Every file format is read by this table."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from predictor.errors import PredictorError


@dataclass(frozen=True)
class Family:
    """How a family differs from Llama."""

    name: str
    model_type: str  # as in config.json
    architecture: str
    gguf_architecture: str  # of rows that share one, a file gets the first whose settings it fits
    tokenizer_class: str  # where there is no tokenizer.json, and the settings name no class
    gguf_pairs_rows: bool = False  # GGUF stores a rotated head's rows i and i + head_dim / 2 as 2i and 2i + 1
    qkv_bias: bool = False
    head_norms: bool = False  # each query and key head is normed before it is rotated
    # Which layers sliding_window covers, unless layer_types says. "upper" ones start at max_window_layers,
    # and slide only with use_sliding_window.
    sliding_layers: Literal["none", "all", "upper"] = "none"
    # What transformers assumes for a key that is absent, which need not be what null means.
    defaults: Mapping[str, int] = field(default_factory=dict, hash=False)
    # Modules that an auto_map may name, whose class has this family's maths under another name. None is run.
    renamed_in: tuple[str, ...] = ()


_MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
_QWEN = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}

FAMILIES = (
    Family("Llama", "llama", "LlamaForCausalLM", "llama", "LlamaTokenizer", gguf_pairs_rows=True),
    Family(
        "Mistral",
        "mistral",
        "MistralForCausalLM",
        "llama",
        "LlamaTokenizer",
        gguf_pairs_rows=True,
        sliding_layers="all",
        defaults=_MISTRAL,
    ),
    Family(
        "Qwen2",
        "qwen2",
        "Qwen2ForCausalLM",
        "qwen2",
        "Qwen2Tokenizer",
        qkv_bias=True,
        sliding_layers="upper",
        defaults=_QWEN,
        renamed_in=("modeling_sdlm",),
    ),
    Family(
        "Qwen3",
        "qwen3",
        "Qwen3ForCausalLM",
        "qwen3",
        "Qwen2Tokenizer",
        head_norms=True,
        sliding_layers="upper",
        defaults=_QWEN | {"head_dim": 128},
    ),
)


def family_of_type(model_type: object) -> Family | None:
    return next((family for family in FAMILIES if family.model_type == model_type), None)


def gguf_families() -> dict[str, list[Family]]:
    """By GGUF's name for the architecture, which does not tell Mistral from Llama."""
    kin: dict[str, list[Family]] = {}
    for family in FAMILIES:
        kin.setdefault(family.gguf_architecture, []).append(family)
    return kin


def is_known(raw: Mapping[str, Any]) -> bool:
    """Whether a config.json's family is in the table. Its settings may still be refused."""
    return _match(raw) is not None


def find_family(raw: Mapping[str, Any]) -> Family:
    """The row for a config.json. Its `model_type` and `architectures` must both fit, where given."""
    if family := _match(raw):
        return family
    model_type, architectures = raw.get("model_type"), _architectures(raw)
    supported = ", ".join(f"{family.name} ({family.architecture})" for family in FAMILIES)
    if not model_type and not architectures:
        raise PredictorError(
            f"config.json has neither model_type nor architectures; use a model of: {supported}"
        )
    found = architectures[0] if architectures else model_type
    raise PredictorError(
        f"the architecture {found!r:.80} (model_type {model_type!r:.80}) is not supported; "
        f"use a model of: {supported}"
    )


def _architectures(raw: Mapping[str, Any]) -> list[str]:
    listed = raw.get("architectures") or []
    return [str(name) for name in (listed if isinstance(listed, list) else [listed])]


def _match(raw: Mapping[str, Any]) -> Family | None:
    # Early conversions spelt it LLaMAForCausalLM.
    model_type, architectures = raw.get("model_type"), [name.lower() for name in _architectures(raw)]
    for family in FAMILIES:
        named, typed = family.architecture.lower() in architectures, model_type == family.model_type
        renamed = _own_module(raw) in family.renamed_in
        if (named and (typed or not model_type)) or (typed and (renamed or not architectures)):
            return family
    return None


def _own_module(raw: Mapping[str, Any]) -> str | None:
    """Where the model's authors define its class. auto_map has "[repository--]module.Class"."""
    classes = raw.get("auto_map")
    target = classes.get("AutoModelForCausalLM") if isinstance(classes, dict) else None
    return target.rpartition("--")[2].partition(".")[0] if isinstance(target, str) else None
