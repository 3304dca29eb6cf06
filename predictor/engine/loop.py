"""The step loop that prefill, plain decoding, chains, trees and blocks all go through."""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from predictor.drafters.base import Step
from predictor.engine.forking import hold_across_fork
from predictor.engine.job import Failing, Job, as_fault
from predictor.engine.scheduler import Scheduler, Turn
from predictor.engine.speculation import Speculation
from predictor.errors import PredictorError
from predictor.policies.base import Pass
from predictor.runtime.row import Rows, require_numbers
from predictor.runtime.runner import ModelRunner
from predictor.runtime.sampler import Sampler
from predictor.state.batch import Feed
from predictor.state.draft import ROOT


class Timing(NamedTuple):
    """Of a whole step, which all its requests share."""

    seconds: float
    drafting_seconds: float  # the part of that in the drafter and the policy


class Engine:
    def __init__(
        self, runner: ModelRunner, sampler: Sampler, scheduler: Scheduler, speculation: Speculation
    ) -> None:
        self.runner = runner
        self.sampler = sampler
        self.scheduler = scheduler
        self.speculation = speculation
        self.listeners: list[Callable[[Job, Step, Timing], None]] = []
        self._lock = threading.RLock()
        self._jobs: dict[Job, None] = {}  # all that have been added and have not left
        self._leaving: list[Job] = []
        self._is_busy = False
        # Ctrl-C may come between any two statements. These show what it cut short, which is mended later.
        self._is_torn = False
        self._committing: Job | None = None
        hold_across_fork(self._lock, self._disown)

    def add(self, job: Job) -> None:
        def enqueue() -> None:
            self._jobs[job] = None
            self.scheduler.waiting.append(job)

        self._alone(enqueue)

    def cancel(self, job: Job) -> None:
        self._leaving.append(job)  # before the wait, so that a step in another thread heeds it
        with self._lock:
            # The garbage collector may close an abandoned stream in the middle of a step.
            if not self._is_busy:
                self._alone(lambda: None)

    def save(self) -> None:
        """Lets the drafter store what it has learnt."""
        with self._lock:
            if not self._is_busy:
                self.speculation.save()

    def step(self) -> None:
        """A job that fails leaves with its `fault` set, and the others go on."""
        self._alone(self._step_or_fail)

    def _alone(self, work: Callable[[], None]) -> None:
        with self._lock:
            try:
                self._is_busy = True
                if self._is_torn:
                    self._mend()
                self._is_torn = True
                self._drop_leaving()
                work()
                self._drop_leaving()
                self._is_torn = False
            finally:
                self._is_busy = False

    def _step_or_fail(self) -> None:
        try:
            self._step()
        except Exception as error:  # that is no one job's fault. Some must leave, or it might come again
            for job in self.scheduler.running or list(self._jobs)[:1]:
                job.fault = job.fault or as_fault(error)
            self._mend()
        self._leaving += [job for job in self._jobs if job.has_ended]

    def _mend(self) -> None:
        """A job whose text was changing fails. The others read theirs again, as after preemption."""
        if (job := self._committing) and not job.has_ended:
            job.fault = PredictorError("it was interrupted while a token was being added; ask again")
        for job in self._jobs:
            job.proposal = None
            with Failing(job):
                self.speculation.release(job)
        self._jobs = {job: None for job in self._jobs if not job.has_ended}
        self.scheduler.restart(list(self._jobs))
        self._committing = None

    def _disown(self) -> None:
        for job in self._jobs:
            job.fault = PredictorError("it belongs to the process from which this one was forked; ask again")
            self._leaving.append(job)

    def _step(self) -> None:
        started = time.perf_counter()
        turns = self.speculation.draft(self.scheduler.schedule())
        drafting_seconds = time.perf_counter() - started
        turns = self.scheduler.reserve(turns)
        if not turns:
            return
        timed = [(job.stats, job.request.output_length > 0) for job in self.scheduler.running]
        is_decoding = all(turn.is_decoding for turn in turns)
        steps: dict[Job, Step] = {}
        with Failing(*(turn.job for turn in turns)):
            for turn, rows in self._forward(turns):
                with Failing(turn.job):
                    require_numbers(rows)
                    self._committing = turn.job
                    steps[turn.job] = self._commit(turn, rows)
                self._committing = None

        committed = time.perf_counter()
        for job, step in steps.items():
            with Failing(job):
                self.speculation.observe(job, step)
        if is_decoding and steps and self.speculation.drafter is not None:
            finished = Pass(
                requests=len(turns),
                rows=sum(1 + len(turn.draft) for turn in turns),
                seconds=committed - started - drafting_seconds,
                drafting_seconds=drafting_seconds + time.perf_counter() - committed,
                tokens=sum(len(step.tokens) for step in steps.values()),
            )
            with Failing(*steps):
                self.speculation.observe_pass(finished)
        ended = time.perf_counter()
        for stats, had_token in timed:
            if had_token:
                stats.decode_s += ended - started
            else:
                stats.prefill_s += ended - started
        timing = Timing(ended - started, drafting_seconds + ended - committed)
        for listener in self.listeners:
            for job, step in steps.items():
                with Failing(job):
                    listener(job, step, timing)

    def _forward(self, turns: Sequence[Turn]) -> Iterable[tuple[Turn, Rows]]:
        """One pass. Returns the turns that emit, with their rows."""
        logits = self.runner.logits([_feed(turn) for turn in turns])
        for turn in turns:
            if not turn.emits:
                turn.job.cached += turn.count
        emitting = [turn for turn in turns if turn.emits]
        if not emitting:
            return ()
        drafts = [(turn.job.request, turn.draft) for turn in emitting]
        tops = [max(self.speculation.top_count(turn.job), turn.job.top_logprob_count) for turn in emitting]
        return zip(emitting, self.sampler.rows(logits, drafts, tops, hidden=self.runner.hidden), strict=True)

    def _commit(self, turn: Turn, rows: Rows) -> Step:
        job, cache = turn.job, self.runner.cache
        draft, (path, closing) = self.speculation.verify(job, turn.draft, rows)
        length, job.new_pieces = len(job.request.tokens), []
        for depth, parent in enumerate([ROOT, *path]):
            token = draft.tokens[path[depth]] if depth < len(path) else closing
            job.commit(token, rows[parent + 1], drafted=depth < len(path))
            if job.result:
                break
        emitted = job.request.tokens[length:]
        path = path[: len(emitted)]
        job.stats.steps += 1
        job.stats.drafted += len(draft)
        job.stats.accepted += len(path)
        stored = path if turn.keeps_nodes else ()
        cache.keep_path(job.blocks, length, stored)
        job.cached, job.fresh = length + len(stored), len(emitted) - len(stored)
        cache.resize(job.blocks, job.cached)
        return Step(draft=draft, path=path, tokens=emitted, rows=rows)

    def _drop_leaving(self) -> None:
        while self._leaving:
            if (job := self._leaving[0]) in self._jobs:
                self.scheduler.remove(job)
                with Failing(job):
                    self.speculation.release(job)
                del self._jobs[job]
            del self._leaving[0]


def _feed(turn: Turn) -> Feed:
    job = turn.job
    tokens = job.request.tokens[job.cached : job.cached + turn.count]
    return Feed(tokens, job.cached, job.blocks, turn.draft, scored=1 + len(turn.draft) if turn.emits else 0)
