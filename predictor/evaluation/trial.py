"""Runs sides in turn over the same prompts and seeds, and records every answer."""

import dataclasses
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

from predictor.arguments import PredictorArgument, request_settings
from predictor.data.examples import Example
from predictor.engine.generation import Generation
from predictor.errors import PredictorError
from predictor.evaluation.accuracy import Metric, target_of
from predictor.evaluation.distance import Distance
from predictor.evaluation.internals import (
    DistanceMeter,
    SharedModels,
    check_strategies,
    engine_of,
    is_lossy,
    model_key,
    strategy_names,
)
from predictor.evaluation.passes import measure_passes
from predictor.evaluation.quality import score_answer
from predictor.evaluation.sides import Side, in_turn
from predictor.evaluation.text_metrics import is_loop, rouge_l
from predictor.ops.noise import derive
from predictor.options.declaration import options_of

WARM_UP_PROMPT = "Hm?"
NO_TASK = "other"

Answer = dict[str, Any]  # one entry of the result file's "answers"

logger = logging.getLogger("predictor")


class Trial:
    def __init__(
        self, sides: Sequence[Side], examples: Sequence[Example], with_quality: bool, metric: Metric | None
    ) -> None:
        """Quality is also measured unasked, if a side is lossy."""
        self._sides, self._examples, self._metric = sides, examples, metric
        for side in sides:
            check_strategies(side.arguments)
        models = SharedModels()
        self.predictors = {side.name: models.fresh(side.arguments) for side in sides}
        with_quality = with_quality or any(map(is_lossy, self.predictors.values()))
        self._meters = {name: DistanceMeter(own) for name, own in self.predictors.items() if with_quality}
        self.metric_failures: list[dict[str, Any]] = []
        self.answers: list[Answer] = []
        self.failures: list[dict[str, Any]] = []
        for plain in {model_key(s.arguments): s for s in sides if s.name == s.baseline}.values():
            models.fresh(plain.arguments).generate([WARM_UP_PROMPT], max_length=4, ignore_eos=True)

    def described(self) -> list[dict[str, Any]]:
        """The result file's "sides"."""
        return [
            {
                "name": side.name,
                "baseline": side.baseline,
                "description": predictor.describe(),
                "arguments": {name: getattr(side.arguments, name) for name in options_of(PredictorArgument)},
                "config": side.config.source if side.config else None,
                "swept": dict(side.config.swept) if side.config else {},
                **strategy_names(predictor),
                "lossy": is_lossy(predictor),
                "is_noise_floor": bool(side.seed_shift),
            }
            for side, predictor in zip(self._sides, self.predictors.values(), strict=True)
        ]

    def run(self) -> Iterator[int]:
        """Yields the number of prompts in each round: one, or as many as the largest batch holds."""
        size = max(side.arguments.batch_size for side in self._sides)
        for round_index, start in enumerate(range(0, len(self._examples), size)):
            indices = range(start, min(start + size, len(self._examples)))
            order = [self._sides[index] for index in in_turn(len(self._sides), round_index)]
            results = {side.name: self._generate(side, indices) for side in order}
            for offset, index in enumerate(indices):
                generations = {name: own[offset] for name, own in results.items()}
                distances = {name: meter.take(offset) for name, meter in self._meters.items()}
                self._record(self._examples[index], generations, distances)
            yield len(indices)
        if not self.answers:
            raise PredictorError(f"no prompt could be answered: {self.failures[0]['error']}")

    def _generate(self, side: Side, indices: range) -> list[Generation]:
        each = []
        for index in indices:
            example = self._examples[index]
            seed = example.own_settings.get("seed", example.seed)
            seed = derive(side.arguments.seed or 0, index) >> 1 if seed is None else seed
            each.append(example.settings | {"seed": seed ^ side.seed_shift})
        return self.predictors[side.name].generate([self._examples[i].prompt for i in indices], each)

    def _record(
        self, example: Example, results: dict[str, Generation], distances: dict[str, Distance]
    ) -> None:
        if failed := [side for side in self._sides if results[side.name].error]:
            error = results[failed[0].name].error
            if failed[0].name != failed[0].baseline:  # plain decoding, which comes first, could answer it
                error = f"side {failed[0].name}: {error}"
            logger.warning("line %d is left out for every side: %s", example.line, error)
            self.failures.append({"line": example.line, "error": error})
            return
        task, answers = example.value("task"), []
        for side in self._sides:
            result = results[side.name]
            answer: Answer = {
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
            if distances:
                answer |= self._quality(side, example, result, distances[side.name])
            answers.append(answer)
        if self._metric:
            for answer, score in zip(answers, self._scores(self._metric, example, answers), strict=True):
                answer["score"] = score
        self.answers += answers  # at once, so that an interrupted trial has each prompt on all sides or none

    def _quality(self, side: Side, example: Example, result: Generation, distance: Distance) -> Answer:
        logprob, undrawable, target = sum(result.logprobs), distance.undrawable, target_of(example)
        if undrawable is None:  # the run's rows were not plain decoding's
            own = {name: value for name, value in example.own_settings.items() if name != "reference"}
            plain, settings = self.predictors[side.baseline], request_settings(side.arguments, own)
            logprob, undrawable = score_answer(plain, example.prompt, result.token_ids, settings)
        return {
            "logprob": logprob if math.isfinite(logprob) else None,
            "undrawable": undrawable,
            "rouge_l": rouge_l(result.text, target) if target else None,
            "total_variation": distance.total_variation,
            "kl": distance.kl,
            "counts": dict(distance.counts),
        }

    def _scores(self, metric: Metric, example: Example, answers: Sequence[Answer]) -> list[float | None]:
        """A line is scored on every side or on none, so that the scores stay paired."""
        scores: list[float | None] = []
        target = target_of(example)
        for answer in answers if target else ():
            try:
                scores.append(metric.score(answer["text"], target))
            except PredictorError as fault:
                error = f"side {answer['side']}: {fault}"
                logger.warning("line %d is left out of the accuracy: %s", example.line, error)
                self.metric_failures.append({"line": example.line, "error": error})
                break
        return scores if len(scores) == len(answers) else [None] * len(answers)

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
