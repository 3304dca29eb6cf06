"""Writes the target's answers with the engine, as one record for each token."""

import logging
from collections import defaultdict, deque
from collections.abc import Generator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from predictor.drafters.base import Drafter, Step
from predictor.drafters.draft_head import emitting_rows
from predictor.engine.job import Job
from predictor.engine.pipeline import Pipeline
from predictor.errors import PredictorError
from predictor.runtime.row import RAW_LOGPROB, TOKEN
from predictor.state.request import Request
from predictor.text.prompt import Prompt
from predictor.training.features import unit_rms

TOP_COUNT = 8
MOST_HELD_OUT = 32
MOST_FAILURES = 32  # in a row, which shows that the fault is not the prompts'

logger = logging.getLogger("predictor")


def record_type(depths: int, hidden_size: int) -> np.dtype[Any]:
    """A token, with the hidden states and the top of the distribution that it came from."""
    return np.dtype(
        [
            ("answer", "<i4"),
            ("token", "<i4"),
            ("top_tokens", "<i4", TOP_COUNT),
            ("top_logprobs", "<f4", TOP_COUNT),
            ("hidden", "<f2", (depths, hidden_size)),
        ]
    )


class Recorder(Drafter):
    """Drafts nothing, and keeps what each step shows."""

    top_count = TOP_COUNT

    def __init__(self) -> None:
        self.seen: defaultdict[Request, list[tuple[Any, ...]]] = defaultdict(list)

    def propose(self, request: Request, limit: int) -> Sequence[int]:
        return ()

    def observe(self, request: Request, step: Step) -> None:
        top = step.rows.entries[0, 1 + TOP_COUNT : 1 + 2 * TOP_COUNT]
        self.seen[request].append(
            (step.tokens[0], top[:, TOKEN], top[:, RAW_LOGPROB], unit_rms(emitting_rows(step).numpy()[0]))
        )


class Answers:
    """Answer i depends on the prompts, the seed and i alone.

    The first `held_out` are greedy, and their prompts come up only once. The rest go round the others.
    """

    def __init__(self, pipeline: Pipeline, recorder: Recorder, prompts: Sequence[Prompt]) -> None:
        self._pipeline, self._recorder = pipeline, recorder
        order = np.random.default_rng(pipeline.arguments.seed).permutation(len(prompts))
        self._prompts = [prompts[index] for index in order]
        self.held_out = min(max(len(prompts) // 10, 1), MOST_HELD_OUT)
        for index in range(len(prompts)):  # once a run has begun, its prompts and settings can't be mended
            self._job(index)

    def write(self, first: int, end: int, record: np.dtype[Any]) -> Generator[NDArray[Any], None, None]:
        """The records of each answer from `first` to `end`, in order. One that fails has none."""
        engine, started, upcoming = self._pipeline.engine, deque[Job](), first
        failures = 0
        try:
            while started or upcoming < end:
                while upcoming < end and len(engine.scheduler.waiting) < self._pipeline.arguments.batch_size:
                    started.append(self._job(upcoming))
                    engine.add(started[-1])
                    upcoming += 1
                if not started[0].has_ended:
                    engine.step()
                    continue
                job = started.popleft()
                seen = self._recorder.seen.pop(job.request, [])
                failures = failures + 1 if job.fault else 0
                if job.fault and failures == MOST_FAILURES:
                    raise job.fault
                if job.fault:
                    logger.warning("answer %d is left out: %s", job.index, job.fault)
                yield np.array([] if job.fault else [(job.index, *step) for step in seen], record)
        finally:
            for job in started:
                engine.cancel(job)
            self._recorder.seen.clear()

    def _job(self, index: int) -> Job:
        held = self.held_out
        place = index if index < held else held + (index - held) % (len(self._prompts) - held)
        settings = self._pipeline.resolve({"temperature": 0} if index < held else {})
        try:
            return self._pipeline.job_from_text(self._prompts[place], settings, index)
        except PredictorError as error:
            raise PredictorError(f"prompt {self._prompts[place]!r:.60}: {error}") from None
