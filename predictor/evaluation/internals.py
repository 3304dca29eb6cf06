"""The only place where measurements reach behind the public class."""

import time
from collections.abc import Callable
from typing import Any

from predictor.arguments import PredictorArgument
from predictor.engine.loop import Engine
from predictor.models.decoder import Decoder
from predictor.predictor import Predictor
from predictor.text.tokenizer import Tokenizer


def engine_of(predictor: Predictor) -> Engine:
    return predictor._engine


def tokenizer_of(predictor: Predictor) -> Tokenizer:
    return predictor._tokenizer


def model_key(arguments: PredictorArgument) -> tuple[object, ...]:
    return arguments.model_name_or_path, arguments.dtype, arguments.quant_type, arguments.num_threads


class SharedModels:
    """Makes predictors that have their own cache and drafter, and loads each model once."""

    def __init__(self) -> None:
        self._models: dict[tuple[object, ...], Decoder] = {}

    def fresh(self, arguments: PredictorArgument) -> Predictor:
        key = model_key(arguments)
        predictor = Predictor(arguments, model=self._models.get(key))
        self._models[key] = engine_of(predictor).runner.model
        return predictor


class DraftingClock:
    """Adds up the time that a predictor spends proposing drafts and learning from what was emitted."""

    def __init__(self, predictor: Predictor) -> None:
        self.seconds = 0.0
        speculation = engine_of(predictor).speculation
        for name in ("draft", "observe"):
            setattr(speculation, name, self._timed(getattr(speculation, name)))

    def _timed(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*positional: Any, **keywords: Any) -> Any:
            started = time.perf_counter()
            result = method(*positional, **keywords)
            self.seconds += time.perf_counter() - started
            return result

        return call
