"""Loads the model for a command."""

from __future__ import annotations

from typing import TYPE_CHECKING

from predictor.arguments import ModelArgument, PredictorArgument
from predictor.cli.console import say, unwind_on_sigterm

if TYPE_CHECKING:
    from predictor import Predictor


def load_predictor(arguments: PredictorArgument, files: ModelArgument) -> Predictor:
    """Creates the predictor and prints the start-up line."""
    from predictor import create_predictor  # not before now: a mistyped flag should not wait for Paddle

    predictor = create_predictor(arguments, files)
    unwind_on_sigterm()  # importing Paddle replaces the handler
    say(predictor.describe())
    return predictor
