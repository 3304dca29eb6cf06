"""The options of `predictor train-head`."""

from __future__ import annotations

from dataclasses import dataclass, field, make_dataclass, replace
from typing import Any

from predictor.arguments import MAX_TOKENS, PredictorArgument
from predictor.options.declaration import CheckedOptions, Group, options_of
from predictor.options.kinds import ByteSize, Integer, Location, Number

TRAINING = Group("Training", "files")
# The predictor's options that say how the target is loaded and how its answers are written.
TARGET_OPTIONS = (
    *("model_name_or_path", "device", "dtype", "quant_type", "lora_path", "lora_scale", "chat_template"),
    *("revision", "pre_tokenizer"),
    *("max_length", "src_length", "temperature", "top_p", "seed", "batch_size", "num_threads", "config"),
)
TARGET_DEFAULTS = {"max_length": 256, "src_length": 256, "seed": 0, "batch_size": 32}


def _target_field(name: str) -> tuple[str, Any, Any]:
    option = options_of(PredictorArgument)[name]
    option = replace(option, default=TARGET_DEFAULTS.get(name, option.default))
    return name, Any, field(default=option.default, metadata={"option": option})


TargetArgument = make_dataclass("TargetArgument", map(_target_field, TARGET_OPTIONS), bases=(CheckedOptions,))


@dataclass(kw_only=True)
class TrainingArgument(CheckedOptions):
    data_file: str | None = TRAINING.option(
        None, Location("a path"), "Prompts to train on, as for `predictor`. Up to 32 are held out."
    )
    output_dir: str | None = TRAINING.option(
        None, Location("a path"), "The head's folder: new, empty, or that of an interrupted run to resume."
    )
    minutes: float = TRAINING.option(
        10.0, Number(0.01, 100_000), "The time for writing answers and training, over all sittings of a run."
    )
    answers: int | None = TRAINING.option(
        None, Integer(1, MAX_TOKENS), "Write this many answers to train on, however long that takes."
    )
    steps: int | None = TRAINING.option(
        None, Integer(1, MAX_TOKENS), "Train for this many steps, however long that takes."
    )
    max_disk: int = TRAINING.option(
        4 << 30, ByteSize(), "The most disk that the answers' hidden states may take."
    )
    head_block: int = TRAINING.option(6, Integer(1, 16), "The positions that the head drafts.")
    head_width: int = TRAINING.option(256, Integer(32, 8192, step=32), "The width of the head's layers.")
    head_layers: int = TRAINING.option(2, Integer(1, 16), "The head's gated layers.")
    head_vocabulary: int = TRAINING.option(
        4096, Integer(32, 1 << 18), "The rows of the head's output layer: the most frequent tokens."
    )
