"""A whole training run: shares the time between writing answers and fitting the head, and reports."""

import contextlib
import copy
import hashlib
import json
import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from predictor.arguments import MAX_TOKENS, PredictorArgument
from predictor.drafters.head.file import HeadFile, write_head
from predictor.engine.identity import answer_identity
from predictor.engine.pipeline import Pipeline
from predictor.errors import PredictorError
from predictor.runtime.runner import require_decoder
from predictor.text.prompt import Prompt
from predictor.training.answers import Answers, Recorder, record_type
from predictor.training.arguments import TrainingArgument
from predictor.training.network import Weights, starting_weights
from predictor.training.trainer import Trainer
from predictor.training.workspace import RECORDS, Progress, Workspace

ANSWER_SHARE = 0.7  # of the time; on a CPU, the rest then goes over the text about four times
DEPTH_SHARES = (0.5, 0.75, 1)  # of the target's layers, after which the head reads
SAVE_SECONDS = 30
REPORTS, LEAST_REPORT_SECONDS = 10, 5
SPARE_SHARE, SPARE_SECONDS = 0.02, 4  # for the last report, and in case the later steps are slower


class Run:
    def __init__(
        self,
        arguments: PredictorArgument,
        own: TrainingArgument,
        prompts: Sequence[Prompt],
        say: Callable[[str], None],
    ) -> None:
        started = time.monotonic()
        self._own, self._say, self._seed = own, say, arguments.seed or 0
        self._workspace = Workspace(str(own.output_dir))
        self._workspace.refuse_taken()
        distinct = {json.dumps(prompt): prompt for prompt in prompts}
        if len(distinct) < 2:
            raise PredictorError("training needs 2 different prompts or more, as some are held out; add more")
        recorder = Recorder()
        recording = copy.copy(arguments)  # `replace` would count every option as given
        recording.speculate_method = recorder
        self._pipeline = pipeline = Pipeline(recording)
        self._target = target = require_decoder(pipeline.engine.runner.model)
        self._depths = sorted({math.ceil(share * target.config.num_layers) for share in DEPTH_SHARES})
        pipeline.engine.runner.tap(self._depths)
        self._record = record_type(len(self._depths), target.config.hidden_size)
        self._answers = Answers(pipeline, recorder, list(distinct.values()))
        self._identity = {
            **answer_identity(pipeline),
            "data_file": hashlib.sha256("".join(distinct).encode()).hexdigest(),
            **{name: value for name, value in asdict(own).items() if name.startswith("head_")},
            "answers": own.answers,
            "steps": own.steps,
        }
        self._origin, self._seconds = started, own.minutes * 60

    def run(self, keep_data: bool) -> None:
        workspace, name = self._workspace, self._pipeline.checkpoint.name
        self._say(f"{name}: {self._target.storage}, {self._target.ops.describe()}")
        with workspace.opened(self._identity) as (progress, state):
            self._origin -= progress.seconds
            if progress.answers:
                self._say(f"Resuming after {progress.answers} answers and {progress.steps} steps")
            if state is None:
                self._write_answers(progress)
            weights = self._train(progress, state)
            summary = {
                "seconds": round(self._elapsed()),
                "answers": progress.answers - self._answers.held_out,
                "tokens": progress.tokens - progress.held_out_tokens,
                "steps": progress.steps,
                "curve": progress.curve,
            }
            write_head(workspace.head, HeadFile(self._depths, weights), self._target, name, summary)
            workspace.clear(keep_data)
        self._say(f"Wrote the head to {workspace.head}: {summary['answers']} answers, {progress.steps} steps")

    def _elapsed(self) -> float:
        return time.monotonic() - self._origin

    def _report(self, line: str) -> None:
        minutes, seconds = divmod(round(self._elapsed()), 60)
        self._say(f"{minutes}:{seconds:02}  {line}")

    def _write_answers(self, progress: Progress) -> None:
        own, workspace, held_out = self._own, self._workspace, self._answers.held_out
        workspace.records(self._record, progress.tokens)
        end = held_out + own.answers if own.answers else MAX_TOKENS
        answers = self._answers.write(progress.answers, end, self._record)
        with (workspace.folder / RECORDS).open("ab") as file, contextlib.closing(answers):

            def save() -> None:
                file.flush()
                os.fsync(file.fileno())
                progress.seconds = self._elapsed()
                workspace.save_answers(progress)
                self._report(f"{progress.answers} answers, {progress.tokens} tokens, {file.tell() >> 20} MiB")

            try:
                for records in answers:
                    if file.tell() + records.nbytes > own.max_disk:
                        if progress.answers <= held_out or own.answers:
                            raise PredictorError(f"max_disk holds only {progress.answers} answers; raise it")
                        self._report("max_disk is reached, so the rest of the time goes to training")
                        break
                    file.write(records.tobytes())
                    progress.answers, progress.tokens = progress.answers + 1, progress.tokens + len(records)
                    if progress.answers <= held_out:
                        progress.held_out_tokens = progress.tokens
                    elif not own.answers and self._elapsed() > ANSWER_SHARE * self._seconds:
                        break
                    if self._elapsed() > progress.seconds + SAVE_SECONDS:
                        save()
            finally:
                save()

    def _train(self, progress: Progress, state: Weights | None) -> Weights:
        own, first = self._own, progress.held_out_tokens
        records = self._workspace.records(self._record, progress.tokens)
        if len(records) == first:
            raise PredictorError("every answer to train on has failed; mend what the warnings name")
        state = state or starting_weights(records[first:], self._target, own, self._seed)
        trainer = Trainer(records, first, self._target, state, self._seed)
        progress.total_steps = progress.total_steps or own.steps
        began, first_step, losses = self._elapsed(), progress.steps, []
        interval = max((self._seconds - began) / REPORTS, LEAST_REPORT_SECONDS)
        planned_end = (1 - SPARE_SHARE) * self._seconds - min(SPARE_SECONDS, self._seconds / 10)
        reported = saved = began
        while progress.steps != progress.total_steps:
            losses.append(trainer.step(progress.steps, progress.total_steps))
            progress.steps += 1
            progress.seconds = now = self._elapsed()
            if not math.isfinite(losses[-1]):
                raise PredictorError("the training diverged; try another seed, or a smaller head_width")
            # The rate decays over the second half, so the total is fixed once as many steps again just fit.
            pace = (now - began) / (progress.steps - first_step)
            if not progress.total_steps and now + progress.steps * pace >= planned_end:
                progress.total_steps = 2 * progress.steps
            is_last = progress.steps == progress.total_steps
            if not is_last and not own.steps and now >= self._seconds:
                self._report(f"the time ran out before step {progress.total_steps}, the last one planned")
                progress.total_steps, is_last = progress.steps, True
            is_due = (
                progress.steps % -(-own.steps // REPORTS) == 0 if own.steps else now >= reported + interval
            )
            if is_last or is_due:
                self._judge(trainer, progress, float(np.mean(losses)))
                reported, losses = now, []
            if not is_last and (now >= saved + SAVE_SECONDS or progress.steps == 1):
                self._workspace.save_training(progress, trainer.state())
                saved = now
        return trainer.network.weights()

    def _judge(self, trainer: Trainer, progress: Progress, loss: float) -> None:
        rates = trainer.acceptance()
        point: dict[str, Any] = {"seconds": round(progress.seconds), "steps": progress.steps}
        progress.curve.append(point | {"acceptance": rates})
        self._report(
            f"step {progress.steps}, loss {loss:.2f}; held-out acceptance by position "
            f"{' '.join(f'{rate:.2f}' for rate in rates)}: {1 + np.cumprod(rates).sum():.2f} tokens a step"
        )
