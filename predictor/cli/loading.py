"""What a command reads: the model, and the files that it must not overwrite."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from predictor.arguments import ModelArgument, PredictorArgument, reference_files
from predictor.cli.console import say, unwind_on_sigterm
from predictor.cli.flags import Given
from predictor.files.writing import Paths, numbered

if TYPE_CHECKING:
    from predictor import Predictor

# JSON Schema ignores unknown keys, and applies `properties` only to what happens to be an object.
_SHAPING_KEYWORDS = frozenset({"type", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"})

logger = logging.getLogger("predictor")


def load_predictor(arguments: PredictorArgument, files: ModelArgument) -> Predictor:
    """Creates the predictor and prints the start-up line."""
    from predictor import create_predictor  # not before now: a mistyped flag should not wait for Paddle

    if arguments.json_schema and _SHAPING_KEYWORDS.isdisjoint(arguments.json_schema):
        logger.warning(
            'json_schema has no "type", so an answer may be any JSON value; give a bare schema, such as '
            '{"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}'
        )
    predictor = create_predictor(arguments, files)
    unwind_on_sigterm()  # importing Paddle replaces the handler
    say(predictor.describe())
    return predictor


def input_paths(given: Given, arguments: PredictorArgument, files: ModelArgument) -> Paths:
    configs = numbered("config", given.config_paths)
    return {"data_file": files.data_file, **reference_files(arguments), **configs}
