"""Finds the file in `predictor/models` that a config.json is for, and has it record its graph."""

import functools
import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any, NamedTuple

from predictor import models
from predictor.errors import PredictorError
from predictor.graph.config import Config
from predictor.graph.config_values import MAX_CONTEXT, size
from predictor.graph.family import Family
from predictor.graph.graph import Graph
from predictor.graph.weights import Weights


class Recorded(NamedTuple):
    family: Family
    config: Config
    graph: Graph


@functools.cache
def all_families() -> tuple[Family, ...]:
    """In the order of their files' names."""
    names = sorted(module.name for module in pkgutil.iter_modules(models.__path__))
    modules = (importlib.import_module(f"{models.__name__}.{name}") for name in names)
    return tuple(module.FAMILY for module in modules if hasattr(module, "FAMILY"))


def record(raw: Mapping[str, Any]) -> Recorded:
    """Needs no weights. What the program would compute wrongly is refused by name."""
    family = find_family(raw)
    for key in ("quantization_config", "quantization"):
        if raw.get(key):
            raise PredictorError(
                f"config.json has {key}, and checkpoints quantized that way are not supported; "
                "use the model's float32, bfloat16 or float16 weights, or a GGUF file"
            )
    if raw.get("max_position_embeddings") is None and raw.get("seq_length") is not None:  # PaddleNLP's
        raw = {**raw, "max_position_embeddings": size(raw, "seq_length", MAX_CONTEXT)}
    config, graph = Config({**family.defaults, **raw}, family.aliases, family.rope_style), Graph()
    family.build(graph, config, Weights())
    graph.require_whole(config.num_layers)
    config.refuse_unread()
    _ = config.tied_embeddings, config.context_length  # the loader reads these later, after any download
    return Recorded(family, config, graph)


def is_known(raw: Mapping[str, Any]) -> bool:
    """Whether a config.json's family has a file. Its settings may still be refused."""
    return _match(raw) is not None


def find_family(raw: Mapping[str, Any]) -> Family:
    """A config.json's `model_type` and `architectures` must both fit, where given."""
    if family := _match(raw):
        return family
    model_type, architectures = raw.get("model_type"), _architectures(raw)
    supported = ", ".join(f"{family.name} ({family.architecture})" for family in all_families())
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
    # Early conversions spelt them LLaMAForCausalLM and Ernie4_5_ForCausalLM.
    model_type, architectures = raw.get("model_type"), [_plainly(name) for name in _architectures(raw)]
    for family in all_families():
        named, typed = _plainly(family.architecture) in architectures, model_type == family.model_type
        renamed = _own_module(raw) in family.renamed_in
        if (named and (typed or not model_type)) or (typed and (renamed or not architectures)):
            return family
    return None


def _plainly(name: str) -> str:
    return name.lower().replace("_", "")


def _own_module(raw: Mapping[str, Any]) -> str | None:
    """Where the model's authors define its class. auto_map has "[repository--]module.Class"."""
    classes = raw.get("auto_map")
    target = classes.get("AutoModelForCausalLM") if isinstance(classes, dict) else None
    return target.rpartition("--")[2].partition(".")[0] if isinstance(target, str) else None
