"""Runs sides in turn over the same prompts and seeds, and records every answer."""

import dataclasses
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

from predictor.arguments import request_settings
from predictor.data_file import Example
from predictor.errors import PredictorError
from predictor.evaluation.internals import SharedModels, engine_of, model_key
from predictor.evaluation.passes import measure_passes
from predictor.evaluation.quality import score_answer
from predictor.evaluation.sides import Side, in_turn
from predictor.evaluation.text_metrics import is_loop, rouge_l
from predictor.ops.noise import derive

WARM_UP_PROMPT = "Hm?"
NO_TASK = "other"

Answer = dict[str, Any]  # one entry of the result file's "answers"

logger = logging.getLogger("predictor")


class Trial:
    def __init__(self, sides: Sequence[Side], examples: Sequence[Example], with_quality: bool) -> None:
        self._sides, self._examples, self._with_quality = sides, examples, with_quality
        models = SharedModels()
        self.predictors = {side.name: models.fresh(side.arguments) for side in sides}
        self.answers: list[Answer] = []
        self.failures: list[dict[str, Any]] = []
        for plain in {model_key(s.arguments): s for s in sides if s.name == s.baseline}.values():
            models.fresh(plain.arguments).generate([WARM_UP_PROMPT], max_length=4, ignore_eos=True)

    def run(self) -> Iterator[int]:
        """Yields the number of prompts in each round: one, or as many as the largest batch holds."""
        size = max(side.arguments.batch_size for side in self._sides)
        for round_index, start in enumerate(range(0, len(self._examples), size)):
            indices = range(start, min(start + size, len(self._examples)))
            order = [self._sides[index] for index in in_turn(len(self._sides), round_index)]
            results = {side.name: self._generate(side, indices) for side in order}
            for offset, index in enumerate(indices):
                self._record(self._examples[index], {name: own[offset] for name, own in results.items()})
            yield len(indices)
        if not self.answers:
            raise PredictorError(f"no prompt could be answered: {self.failures[0]['error']}")

    def _generate(self, side: Side, indices: range) -> list[Any]:
        each = []
        for index in indices:
            example = self._examples[index]
            seed = derive(side.arguments.seed or 0, index) >> 1 if example.seed is None else example.seed
            each.append(example.settings | {"seed": seed ^ side.seed_shift})
        return self.predictors[side.name].generate([self._examples[i].prompt for i in indices], each)

    def _record(self, example: Example, results: dict[str, Any]) -> None:
        if failed := [side for side in self._sides if results[side.name].error]:
            error = results[failed[0].name].error
            if failed[0].name != failed[0].baseline:  # plain decoding, which comes first, could answer it
                error = f"side {failed[0].name}: {error}"
            logger.warning("line %d is left out for every side: %s", example.line, error)
            self.failures.append({"line": example.line, "error": error})
            return
        task, target, answers = example.record.get("task"), _target(example), []
        for side in self._sides:
            result = results[side.name]
            answer = {
                "side": side.name,
                "line": example.line,
                "task": NO_TASK if task in (None, "") else str(task),
                "text": result.text,
                "token_ids": result.token_ids,
                "finish_reason": result.finish_reason,
                **dataclasses.asdict(result.stats),
                "equals_plain": result.token_ids == results[side.baseline].token_ids,
                "is_loop": is_loop(result.token_ids),
            }
            if self._with_quality:
                settings = request_settings(side.arguments, {})
                plain = self.predictors[side.baseline]
                score = score_answer(plain, example.prompt, result.token_ids, settings)
                answer["logprob"] = score.logprob if math.isfinite(score.logprob) else None
                answer["undrawable"] = score.undrawable
                answer["rouge_l"] = rouge_l(result.text, target) if target else None
            answers.append(answer)
        self.answers += answers  # at once, so that an interrupted trial has each prompt on all sides or none

    def machine(self) -> dict[str, Any]:
        """The cost of a pass and the memory bandwidth, for the first side's model."""
        runner = engine_of(self.predictors[self._sides[0].name]).runner
        seconds, bandwidth = measure_passes(runner)
        return {
            "passes": [{"rows": rows, "seconds": s, "cost": s / seconds[1]} for rows, s in seconds.items()],
            "bytes_per_pass": runner.model.bytes_per_pass,
            "read_bytes_per_s": bandwidth,
            "bandwidth_share": runner.model.bytes_per_pass / seconds[1] / bandwidth,
        }


def _target(example: Example) -> str:
    target = example.record.get("tgt")
    last = target[-1] if isinstance(target, list) and target else target
    return last.strip() if isinstance(last, str) else ""
