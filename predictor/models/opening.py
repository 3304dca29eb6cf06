"""All that the arguments name of the target, short of its weights."""

from typing import Any, NamedTuple

from predictor.arguments import PredictorArgument
from predictor.checkpoints.base import Checkpoint
from predictor.models.base import AdapterChoice
from predictor.models.loading import open_target
from predictor.text.loading import load_tokenizer
from predictor.text.tokenizer import Tokenizer


class OpenedModel(NamedTuple):
    checkpoint: Checkpoint
    tokenizer: Tokenizer
    adapter: AdapterChoice | None
    end_tokens: frozenset[int]
    sampling: dict[str, Any]  # the model's own settings, as checked fields of GenerationSettings


def open_model(arguments: PredictorArgument) -> OpenedModel:
    checkpoint = open_target(arguments.model_name_or_path)
    tokenizer = load_tokenizer(checkpoint, arguments.chat_template)
    adapter = AdapterChoice(arguments.lora_path, arguments.lora_scale) if arguments.lora_path else None
    return OpenedModel(checkpoint, tokenizer, adapter, checkpoint.end_token_ids | tokenizer.end_token_ids, {})
