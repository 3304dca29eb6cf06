"""What a reader is told about a model family. The readers themselves know none."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from predictor.checkpoints.gguf.naming import GgufNaming

# Where a multimodal checkpoint has its text model.
_TEXT_MODEL = re.compile(r"^(language_model\.(?=model\.|lm_head)|model\.(?:language_model|text_model)\.)")


@dataclass(frozen=True, kw_only=True)
class Naming:
    model_type: str  # as in config.json, and the start of PaddleNLP's tensor names
    architecture: str  # transformers' class
    gguf: GgufNaming | None = None  # without it, no GGUF file is of this family
    # Patterns and their replacements, in order, from stored names to those that the family's file reads.
    renames: Mapping[str, str] = field(default_factory=dict)
    transposed: str | None = None  # a pattern for the weights that transformers stores as [inputs, outputs]

    def rename(self, stored: str) -> str:
        name = _TEXT_MODEL.sub(lambda found: "model." * found[0].startswith("model."), stored)
        for pattern, replacement in self.renames.items():
            name = re.sub(pattern, replacement, name)
        return name
