"""Finds the file in `predictor/models` that a config.json is for, and has it record its graph."""

import functools
import importlib
import pkgutil
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from predictor import models
from predictor.checkpoints.naming import architectures_of
from predictor.checkpoints.quantized.names import SORTED_NAMES
from predictor.checkpoints.quantized.settings import read_quantization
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
    if quantization := read_quantization(raw):
        family = replace(family, unused=(*family.unused, *quantization.unused, SORTED_NAMES))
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
    if family := _match(raw):
        return family
    model_type, architectures = raw.get("model_type"), architectures_of(raw)
    supported = ", ".join(family.name for family in all_families())
    if not model_type and not architectures:
        raise PredictorError(
            f"config.json has neither model_type nor architectures; use a model of: {supported}"
        )
    found = architectures[0] if architectures else model_type
    raise PredictorError(
        f"the architecture {found!r:.80} (model_type {model_type!r:.80}) is not supported; "
        f"use a model of: {supported}"
    )


def _match(raw: Mapping[str, Any]) -> Family | None:
    return next((family for family in all_families() if family.describes(raw)), None)
