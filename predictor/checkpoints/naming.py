"""What a reader is told about a model family. The readers themselves know none."""

from dataclasses import dataclass

from predictor.checkpoints.gguf.naming import GgufNaming


@dataclass(frozen=True, kw_only=True)
class Naming:
    model_type: str  # as in config.json, and the start of PaddleNLP's tensor names
    architecture: str  # transformers' class
    gguf: GgufNaming | None = None  # without it, no GGUF file is of this family
