"""What a reader is told about a model family. The readers themselves know none."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from predictor.checkpoints.gguf.naming import GgufNaming

# These raise for a model that can't be run: given its config, and given that with its tensors' names.
CheckConfig = Callable[[dict[str, Any]], object]
CheckNames = Callable[[dict[str, Any], Iterable[str]], object]


@dataclass(frozen=True, kw_only=True)
class Naming:
    model_type: str  # as in config.json, and the start of PaddleNLP's tensor names
    architecture: str  # transformers' class
    gguf: GgufNaming | None = None  # without it, no GGUF file is of this family
