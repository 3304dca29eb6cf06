"""How a file in `predictor/models` declares its family."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from predictor.checkpoints.naming import Naming
from predictor.graph.config import Config
from predictor.graph.graph import Graph
from predictor.graph.rope import RopeStyle
from predictor.graph.weights import Weights


@dataclass(frozen=True, kw_only=True, eq=False)
class Family(Naming):
    name: str  # for messages
    build: Callable[[Graph, Config, Weights], object]
    tokenizer_class: str | None = None  # where there is no tokenizer.json, and the settings name no class
    # What transformers assumes for a key that is absent, which need not be what null means.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)  # its own spellings of the usual keys
    rope_style: RopeStyle = field(default_factory=RopeStyle)
    # Patterns for stored tensors that are rightly left out, beside those that any family may have.
    unused: tuple[str, ...] = ()
