"""What the engine's process tells of each step: the choices' news, their slots, and the counts."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Literal

from predictor.drafters.base import Step
from predictor.engine.job import Job, as_fault
from predictor.engine.loop import Engine
from predictor.engine.timing import Timing
from predictor.errors import PredictorError
from predictor.server import messages
from predictor.server.messages import Ending, Status, Update
from predictor.server.prediction import Prediction

_SHARED_FAULT = "a step that it shared with other requests failed; ask again, or see the server's log"

logger = logging.getLogger("predictor")


@dataclass
class Entry:
    """What the server knows of a job, beside what the engine does."""

    key: int
    speculates: bool
    prediction: Prediction | None
    reported: int = 0  # tokens
    reported_asides: int = 0
    accepted_predictions: int = 0
    rejected_predictions: int = 0


class Reporter:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._entries: dict[Job, Entry] = {}
        self._slots: dict[Job, int] = {}
        self._status = Status()
        engine.listeners.append(self._count)

    def follow(self, job: Job, entry: Entry) -> None:
        self._entries[job] = entry

    def forget(self, job: Job) -> None:
        del self._entries[job]
        self._slots.pop(job, None)

    def _count(self, job: Job, step: Step, _: Timing) -> None:
        status, entry = self._status, self._entries[job]
        if job.stats.steps == 1:
            status.prompt_tokens += job.request.prompt_length
            status.cached_tokens += job.public_reuse
        status.generated_tokens += len(step.tokens)
        status.drafted_tokens += len(step.draft)
        status.accepted_tokens += len(step.path)
        if entry.prediction:
            accepted, rejected = entry.prediction.count(step, job.request.tokens[-len(step.tokens) - 1])
            entry.accepted_predictions += accepted
            entry.rejected_predictions += rejected

    def report(self, failures: Sequence[Update]) -> messages.Report:
        """What is new since the last report. `failures` are of choices that have no job."""
        scheduler, cache, status = self._engine.scheduler, self._engine.runner.cache, self._status
        ended = [job for job in self._entries if job.has_ended]
        active = [*ended, *scheduler.running]
        self._assign_slots([job for job in active if not job.fault])  # one may fail while it waits
        updates = list(failures)
        for job in active:
            if job.fault or len(job.logprobs) > self._entries[job].reported:
                updates.append(self._update(job, ended))
        for job in ended:
            self._slots.pop(job, None)
        status.slots = {}
        for job, number in self._slots.items():
            entry = self._entries[job]
            status.slots[number] = messages.Slot(entry.key, entry.speculates, entry.reported, job.remaining)
        status.waiting = len(scheduler.waiting)
        status.used_blocks, status.kept_blocks = cache.total_blocks - cache.free_blocks, cache.kept_blocks
        status.used_window_blocks = sum(group.total_blocks - group.free_blocks for group in cache.pooled)
        return messages.Report(updates, status)

    def _assign_slots(self, active: list[Job]) -> None:
        """A job keeps its slot's number until it ends or is preempted."""
        slots = {job: self._slots[job] for job in active if job in self._slots}
        taken = set(slots.values())
        free = (slot for slot in count() if slot not in taken)
        self._slots = slots | {job: next(free) for job in active if job not in slots}

    def _update(self, job: Job, ended: list[Job]) -> Update:
        entry, ending = self._entries[job], None
        if fault := job.fault:
            sharers = {other.caller for other in ended if other.fault and _root(other.fault) is _root(fault)}
            return messages.failure(entry.key, withheld(fault) if len(sharers) > 1 else str(fault))
        start, entry.reported = entry.reported, len(job.logprobs)
        text = "".join(job.pieces)
        tops = list(map(messages.packed_top, job.top_logprobs))
        job.pieces.clear()
        job.top_logprobs.clear()
        asides, entry.reported_asides = job.asides[entry.reported_asides :], len(job.asides)
        scores = []
        if job.scores and not start:
            scores = list(
                zip(job.scores.logprobs, map(messages.packed_top, job.scores.top_logprobs), strict=True)
            )
        if job.result:
            cause: Literal["eos", "word", "limit"] = "word" if job.stop_string else "eos"
            ending = Ending(
                "limit" if job.result.finish_reason == "length" else cause,
                job.stop_string,
                job.stats,
                job.request.output_length,
                job.reused,
                entry.accepted_predictions,
                entry.rejected_predictions,
                job.reasoning_tokens,
            )
        return Update(
            entry.key,
            self._slots[job],
            text,
            job.request.tokens[job.request.prompt_length + start :],
            job.logprobs[start:],
            tops,
            ending,
            None,
            asides,
            scores,
        )


def withheld(error: Exception) -> str:
    """An error that several requests share may quote the text of any, so only the log gets it."""
    logger.warning("%s", as_fault(error))
    return _SHARED_FAULT


def _root(fault: PredictorError) -> BaseException:
    return fault.__cause__ or fault
