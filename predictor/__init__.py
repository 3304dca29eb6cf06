"""LLM inference on PaddlePaddle, with speculative decoding and pluggable verify strategies."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from predictor.arguments import GenerationSettings as GenerationSettings
    from predictor.arguments import ModelArgument as ModelArgument
    from predictor.arguments import PredictorArgument as PredictorArgument
    from predictor.drafters.base import Drafter as Drafter
    from predictor.engine.generation import Generation as Generation
    from predictor.engine.generation import Stats as Stats
    from predictor.errors import PredictorError as PredictorError
    from predictor.predictor import Predictor as Predictor
    from predictor.predictor import Stream as Stream
    from predictor.predictor import create_predictor as create_predictor
    from predictor.runtime.row import Row as Row
    from predictor.state.draft import Draft as Draft
    from predictor.state.request import Request as Request
    from predictor.verifiers.base import Verdict as Verdict
    from predictor.verifiers.base import Verifier as Verifier

# Loaded on first use, so that `predictor --help` does not wait for numpy and the tokenizer.
_HOMES = {
    "Draft": "state.draft",
    "Drafter": "drafters.base",
    "Generation": "engine.generation",
    "GenerationSettings": "arguments",
    "ModelArgument": "arguments",
    "Predictor": "predictor",
    "PredictorArgument": "arguments",
    "PredictorError": "errors",
    "Request": "state.request",
    "Row": "runtime.row",
    "Stats": "engine.generation",
    "Stream": "predictor",
    "Verdict": "verifiers.base",
    "Verifier": "verifiers.base",
    "create_predictor": "predictor",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
