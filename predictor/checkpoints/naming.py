"""What a reader is told about a model family. The readers themselves know none."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from predictor.checkpoints.gguf.naming import GgufNaming
from predictor.checkpoints.paddlenlp_naming import PaddleNaming

# These raise for a model that can't be run: given its config, and given that with its tensors' names.
CheckConfig = Callable[[dict[str, Any]], object]
CheckNames = Callable[[dict[str, Any], Iterable[str]], object]

# Where a multimodal checkpoint has its text model.
_TEXT_MODEL = re.compile(r"^(language_model\.(?=model\.|lm_head)|model\.(?:language_model|text_model)\.)")


@dataclass(frozen=True, kw_only=True, eq=False)
class Naming:
    model_type: str  # as in config.json
    architecture: str  # transformers' class
    gguf: GgufNaming | None = None  # without it, no GGUF file is of this family
    paddle: PaddleNaming = field(default_factory=PaddleNaming)
    # Patterns and their replacements, in order, from stored names to those that the family's file reads.
    renames: Mapping[str, str] = field(default_factory=dict)
    transposed: str | None = None  # a pattern for the weights that transformers stores as [inputs, outputs]

    # Modules that an auto_map may name, whose class has this family's maths under another name. None is run.
    renamed_in: tuple[str, ...] = ()

    @property
    def paddle_type(self) -> str:
        """The start of PaddleNLP's tensor names."""
        return self.paddle.model_type or self.model_type

    def describes(self, config: Mapping[str, Any]) -> bool:
        """Its `model_type` and `architectures` must both fit, where given."""
        model_type, architectures = config.get("model_type"), [*map(plainly, architectures_of(config))]
        named, typed = plainly(self.architecture) in architectures, model_type == self.model_type
        renamed = own_module(config) in self.renamed_in
        return (named and (typed or not model_type)) or (typed and (renamed or not architectures))

    def describes_for_paddle(self, config: Mapping[str, Any]) -> bool:
        """For a config.json of PaddleNLP's, where a class that `paddle` lists decides by itself."""
        if architectures := {*map(plainly, architectures_of(config))}:
            return self.describes(config) or not architectures.isdisjoint(
                map(plainly, self.paddle.architectures)
            )
        return config.get("model_type") in (self.model_type, self.paddle_type)

    def rename(self, stored: str) -> str:
        name = _TEXT_MODEL.sub(lambda found: "model." * found[0].startswith("model."), stored)
        for pattern, replacement in self.renames.items():
            name = re.sub(pattern, replacement, name)
        return name


def architectures_of(config: Mapping[str, Any]) -> list[str]:
    listed = config.get("architectures") or []
    return [str(name) for name in (listed if isinstance(listed, list) else [listed])]


def plainly(architecture: str) -> str:
    """Early conversions spelt them LLaMAForCausalLM and Ernie4_5_ForCausalLM."""
    return architecture.lower().replace("_", "")


def own_module(config: Mapping[str, Any]) -> str | None:
    """Where the model's authors define its class. auto_map has "[repository--]module.Class"."""
    classes = config.get("auto_map")
    target = classes.get("AutoModelForCausalLM") if isinstance(classes, dict) else None
    return target.rpartition("--")[2].partition(".")[0] if isinstance(target, str) else None
