"""All that the arguments name of the target, short of its weights."""

import os
from typing import Any, NamedTuple

from predictor.arguments import PredictorArgument
from predictor.checkpoints import files, generation
from predictor.checkpoints.base import Checkpoint
from predictor.checkpoints.gguf.checkpoint import GgufCheckpoint
from predictor.checkpoints.lora.opening import adapter_folder, embedded_adapter
from predictor.model_loader.base import AdapterChoice
from predictor.model_loader.loading import open_target
from predictor.text.loading import load_tokenizer
from predictor.text.tokenizer import Tokenizer


class OpenedModel(NamedTuple):
    checkpoint: Checkpoint
    tokenizer: Tokenizer
    adapter: AdapterChoice | None
    end_tokens: frozenset[int]
    sampling: dict[str, Any]  # the model's own settings, as checked fields of GenerationSettings


def open_model(arguments: PredictorArgument) -> OpenedModel:
    checkpoint = open_target(arguments.model_name_or_path, arguments.revision)
    name = arguments.lora_path or embedded_adapter(checkpoint)
    adapter = AdapterChoice(name, arguments.lora_scale) if name else None
    folder = adapter_folder(name) if name else None
    if folder and folder.samefile(checkpoint.folder) and not isinstance(checkpoint, GgufCheckpoint):
        folder = None  # its files are the model's
    tokenizer = load_tokenizer(checkpoint, arguments.chat_template, arguments.pre_tokenizer, folder)
    end_tokens, sampling = checkpoint.end_token_ids, checkpoint.sampling()
    if folder and os.path.lexists(folder / files.GENERATION_CONFIG):
        end_tokens = generation.end_tokens(folder) or end_tokens
        sampling |= generation.folder_sampling(folder)
    return OpenedModel(checkpoint, tokenizer, adapter, end_tokens | tokenizer.end_token_ids, sampling)
