"""Where a step's time goes."""

import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from predictor.drafters.base import Step
from predictor.engine.job import Job
from predictor.engine.scheduler import ScheduledRequest
from predictor.policies.base import Pass


class Timing(NamedTuple):
    """Of a whole step, which all its requests share."""

    seconds: float
    drafting_seconds: float  # the part of that in the drafter and the policy


class StepClock:
    """A step drafts, runs its pass and commits, and then lets the drafter learn, which counts as drafting."""

    def __init__(self) -> None:
        self._started = self._pass_started = self._pass_ended = time.perf_counter()
        self._waiting: list[tuple[Job, bool]] = []

    def start_pass(self, running: Iterable[Job]) -> None:
        self._pass_started = time.perf_counter()
        self._waiting = [(job, job.request.output_length > 0) for job in running]

    def end_pass(self) -> None:
        self._pass_ended = time.perf_counter()

    def measured_pass(self, scheduled: Sequence[ScheduledRequest], steps: Iterable[Step]) -> Pass:
        return Pass(
            requests=len(scheduled),
            rows=sum(1 + len(one.draft) for one in scheduled),
            seconds=self._pass_ended - self._pass_started,
            drafting_seconds=self._so_far().drafting_seconds,
            tokens=sum(len(step.tokens) for step in steps),
        )

    def stop(self) -> Timing:
        """Charges the step to every job that was running."""
        timing = self._so_far()
        for job, had_token in self._waiting:
            if had_token:
                job.stats.decode_s += timing.seconds
            else:
                job.stats.prefill_s += timing.seconds
        return timing

    def _so_far(self) -> Timing:
        seconds = time.perf_counter() - self._started
        return Timing(seconds, seconds - (self._pass_ended - self._pass_started))
