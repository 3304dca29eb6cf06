"""Scores an answer against its line's `tgt`, by the metric that `--metric` names."""

import logging
import numbers
import os
import runpy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from predictor.data.examples import Example
from predictor.engine.plugins import blame
from predictor.errors import PredictorError
from predictor.evaluation.text_metrics import contains, last_number, rouge_l
from predictor.options.declaration import did_you_mean

BUILT_IN: dict[str, Callable[[str, str], Any]] = {
    "exact": lambda answer, target: answer.strip() == target,
    "contains": contains,
    "number": lambda answer, target: last_number(answer) == last_number(target),
    "rouge_l": rouge_l,
}

logger = logging.getLogger("predictor")


def target_of(example: Example) -> str:
    """Its last `tgt`, or nothing."""
    target = example.value("tgt")
    last = target[-1] if isinstance(target, list) and target else target
    return str(last).strip() if type(last) in (str, int, float) else ""


class Metric:
    def __init__(self, name: str) -> None:
        self.name = name
        self.path: str | None = None
        path, _, function = name.rpartition(":")
        if name in BUILT_IN:
            self._function = BUILT_IN[name]
        elif path.endswith(".py"):
            self.path = os.path.expanduser(path)
            with blame(f"--metric {name} could not be loaded", "check the name and the code behind it"):
                found = runpy.run_path(self.path).get(function)
            if not callable(found):
                raise PredictorError(
                    f"{path} has no function {function!r:.80}; define it, taking (answer, target)"
                )
            self._function = found
        else:
            hint = did_you_mean(name, BUILT_IN) or f"; use {', '.join(BUILT_IN)} or file.py:function"
            raise PredictorError(f"unknown --metric {name!r:.80}{hint}")

    def check_targets(self, examples: Sequence[Example]) -> None:
        missing = [example.line for example in examples if not target_of(example)]
        if len(missing) == len(examples):
            raise PredictorError('--metric needs right answers, and no line has one; add a "tgt" to each')
        for example in examples if self.name == "number" else ():
            if (target := target_of(example)) and last_number(target) is None:
                raise PredictorError(
                    f"the tgt of line {example.line} holds no number; mend it, or use another --metric"
                )
        if missing:
            message = "%d of %d lines have no tgt, and are left out of the accuracy; the first is line %d"
            logger.warning(message, len(missing), len(examples), missing[0])

    def score(self, answer: str, target: str) -> float:
        with blame(f"metric {self.name} failed", "it must take (answer, target) and return 0 to 1"):
            score = self._function(answer, target)
        if not (isinstance(score, numbers.Real | np.bool_) and 0 <= float(score) <= 1):
            raise PredictorError(
                f"metric {self.name} returned {score!r:.40}; return True, False or a number from 0 to 1"
            )
        return float(score)
