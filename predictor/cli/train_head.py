"""`predictor train-head`: trains a draft head on the model's own answers."""

from __future__ import annotations

from collections.abc import Sequence

from predictor.arguments import PredictorArgument
from predictor.cli.console import say, unwind_on_sigterm
from predictor.cli.flags import parse_flags
from predictor.data.reading import read_prompts
from predictor.errors import PredictorError
from predictor.training.arguments import TARGET_DEFAULTS, TargetArgument, TrainingArgument

ABOUT = (
    "Trains a draft head for a model: writes its answers to the prompts in --data_file, then fits the head "
    "to them. Run the same command again to resume."
)


def run(words: Sequence[str], keep_data: bool = False) -> int:
    """`keep_data` leaves the answers in the folder, for a benchmark to read."""
    given = parse_flags(words, "predictor train-head", ABOUT, TrainingArgument, TargetArgument)
    own, arguments = given.build(TrainingArgument), given.build(PredictorArgument, **TARGET_DEFAULTS)
    if own.data_file is None or own.output_dir is None:
        raise PredictorError("train-head needs prompts and a folder; give --data_file and --output_dir")
    prompts = [example.prompt for example in read_prompts(own.data_file)]

    from predictor.training.run import Run  # not before now: this loads Paddle

    unwind_on_sigterm()  # importing Paddle replaces the handler
    try:
        Run(arguments, own, prompts, say).run(keep_data)
    except OSError as error:
        raise PredictorError(
            f"cannot write to {own.output_dir}: {error.strerror}; mend that, and run the command again"
        ) from None
    return 0
