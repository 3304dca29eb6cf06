"""LLM inference on PaddlePaddle, with speculative decoding and pluggable verify strategies."""

# Not typing's, which takes a while to import: the command can't catch Ctrl-C until this file has run.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from predictor.arguments import GenerationSettings as GenerationSettings
    from predictor.arguments import ModelArgument as ModelArgument
    from predictor.arguments import PredictorArgument as PredictorArgument
    from predictor.drafters.base import Drafter as Drafter
    from predictor.drafters.base import Order as Order
    from predictor.drafters.base import Step as Step
    from predictor.drafters.base import Terms as Terms
    from predictor.engine.generation import Generation as Generation
    from predictor.engine.generation import Score as Score
    from predictor.engine.generation import Stats as Stats
    from predictor.engine.generation import ToolCall as ToolCall
    from predictor.engine.job import Piece as Piece
    from predictor.errors import PredictorError as PredictorError
    from predictor.policies.base import DraftPolicy as DraftPolicy
    from predictor.policies.base import Pass as Pass
    from predictor.predictor import Predictor as Predictor
    from predictor.predictor import Stream as Stream
    from predictor.predictor import create_predictor as create_predictor
    from predictor.runtime.model_info import ModelInfo as ModelInfo
    from predictor.runtime.model_info import Tokenizer as Tokenizer
    from predictor.runtime.row import Row as Row
    from predictor.state.draft import Draft as Draft
    from predictor.state.request import Request as Request
    from predictor.verifiers.base import Explanation as Explanation
    from predictor.verifiers.base import Verdict as Verdict
    from predictor.verifiers.base import Verifier as Verifier

# Loaded on first use, so that `predictor --help` does not wait for numpy and the tokenizer.
_HOMES = {
    "Draft": "state.draft",
    "DraftPolicy": "policies.base",
    "Drafter": "drafters.base",
    "Explanation": "verifiers.base",
    "Generation": "engine.generation",
    "GenerationSettings": "arguments",
    "ModelArgument": "arguments",
    "ModelInfo": "runtime.model_info",
    "Order": "drafters.base",
    "Pass": "policies.base",
    "Piece": "engine.job",
    "Predictor": "predictor",
    "PredictorArgument": "arguments",
    "PredictorError": "errors",
    "Request": "state.request",
    "Row": "runtime.row",
    "Score": "engine.generation",
    "Stats": "engine.generation",
    "Step": "drafters.base",
    "Stream": "predictor",
    "Terms": "drafters.base",
    "Tokenizer": "runtime.model_info",
    "ToolCall": "engine.generation",
    "Verdict": "verifiers.base",
    "Verifier": "verifiers.base",
    "create_predictor": "predictor",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> "Any":
    import importlib

    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
