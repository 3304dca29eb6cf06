"""The model families that the decoder runs, one row each."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from predictor.errors import PredictorError


@dataclass(frozen=True)
class Family:
    name: str
    model_type: str  # as in config.json
    architecture: str


FAMILIES = (Family(name="Llama", model_type="llama", architecture="LlamaForCausalLM"),)


def find_family(raw: Mapping[str, Any]) -> Family:
    """The row for a config.json. Its `model_type` and `architectures` must both fit, where given."""
    model_type = raw.get("model_type")
    listed = raw.get("architectures") or []
    architectures = [str(name) for name in (listed if isinstance(listed, list) else [listed])]
    supported = ", ".join(f"{family.name} ({family.architecture})" for family in FAMILIES)
    if not model_type and not architectures:
        raise PredictorError(
            f"config.json has neither model_type nor architectures; use a model of: {supported}"
        )
    for family in FAMILIES:
        # Early conversions spelt it LLaMAForCausalLM.
        named = family.architecture.lower() in (name.lower() for name in architectures)
        if (named or not architectures) and (not model_type or model_type == family.model_type):
            return family
    found = architectures[0] if architectures else model_type
    raise PredictorError(
        f"the architecture {found!r} (model_type {model_type!r}) is not supported; "
        f"use a model of: {supported}"
    )
