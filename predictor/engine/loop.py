"""The step loop that prefill, plain decoding, chains and trees all go through."""

import threading
from collections.abc import Callable, Iterable, Sequence

from predictor.drafters.base import Step
from predictor.engine.forking import hold_across_fork
from predictor.engine.job import Job, fail_on_error
from predictor.engine.scheduler import ScheduledRequest, Scheduler
from predictor.engine.speculation import Speculation
from predictor.engine.timing import StepClock, Timing
from predictor.errors import PredictorError
from predictor.runtime.row import Rows, require_numbers
from predictor.runtime.runner import ModelRunner
from predictor.runtime.sampler import Sampler
from predictor.state.batch import Feed
from predictor.state.draft import ROOT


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
            self.scheduler.add(job)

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
                job.fail(error)
            self._mend()
        self._leaving += [job for job in self._jobs if job.has_ended]

    def _mend(self) -> None:
        """A job whose text was changing fails. The others read theirs again, as after preemption."""
        if (job := self._committing) and not job.has_ended:
            job.fault = PredictorError("it was interrupted while a token was being added; ask again")
        for job in self._jobs:
            job.proposal = None
            with fail_on_error(job):
                self.speculation.release(job)
        self._jobs = {job: None for job in self._jobs if not job.has_ended}
        self.scheduler.restart(list(self._jobs))
        self._committing = None

    def _disown(self) -> None:
        for job in self._jobs:
            job.fault = PredictorError("it belongs to the process from which this one was forked; ask again")
            self._leaving.append(job)

    def _step(self) -> None:
        clock = StepClock()
        scheduled = self.scheduler.reserve(self.speculation.draft(self.scheduler.schedule()))
        if not scheduled:
            return
        is_decoding = all(one.is_decoding for one in scheduled)
        clock.start_pass(self.scheduler.running)
        steps = self._run(scheduled)
        self.scheduler.advance(scheduled)
        clock.end_pass()
        for job, step in steps.items():
            with fail_on_error(job):
                self.speculation.observe(job, step)
        if is_decoding and steps and self.speculation.drafter is not None:
            with fail_on_error(*steps):
                self.speculation.observe_pass(clock.measured_pass(scheduled, steps.values()))
        timing = clock.stop()
        for listener in self.listeners:
            for job, step in steps.items():
                with fail_on_error(job):
                    listener(job, step, timing)

    def _run(self, scheduled: Sequence[ScheduledRequest]) -> dict[Job, Step]:
        steps: dict[Job, Step] = {}
        with fail_on_error(*(one.job for one in scheduled)):
            for one, rows in self._forward(scheduled):
                with fail_on_error(one.job):
                    require_numbers(rows)
                    self._committing = one.job
                    steps[one.job] = self._commit(one, rows)
                self._committing = None
        return steps

    def _forward(self, scheduled: Sequence[ScheduledRequest]) -> Iterable[tuple[ScheduledRequest, Rows]]:
        """One pass. Returns those that emit, with their rows."""
        feeds = [_feed(one) for one in scheduled]
        logits = self.runner.logits(feeds)
        self.speculation.read(scheduled, self.runner.hidden)
        drafts, tops = [], []  # in the order of the logits
        for one, feed in zip(scheduled, feeds, strict=True):
            job = one.job
            if job.scores and feed.also_scored:
                drafts.append(job.scores.question(feed.also_scored))
                tops.append(max(job.scores.top_count, 1))
            if one.emits:
                drafts.append((job.request, one.draft))
                tops.append(max(self.speculation.top_count(job), job.top_logprob_count))
            else:
                job.cached += one.count
        rows = iter(
            self.sampler.rows(logits, drafts, tops, hidden=self.runner.scored_hidden) if drafts else ()
        )
        emitting = []
        for one, feed in zip(scheduled, feeds, strict=True):
            if one.job.scores and feed.also_scored:
                one.job.scores.add(feed.also_scored, next(rows))
            if one.emits:
                emitting.append((one, next(rows)))
        return emitting

    def _commit(self, one: ScheduledRequest, rows: Rows) -> Step:
        job, cache = one.job, self.runner.cache
        draft, (path, bonus) = self.speculation.verify(job, one.draft, rows)
        length, job.new_pieces = len(job.request.tokens), []
        for depth, parent in enumerate([ROOT, *path]):
            token = draft.tokens[path[depth]] if depth < len(path) else bonus
            job.commit(token, rows[parent + 1], drafted=depth < len(path))
            if job.result:
                break
        emitted = job.request.tokens[length:]
        path = path[: len(emitted)]
        job.stats.steps += 1
        job.stats.drafted += len(draft)
        job.stats.accepted += len(path)
        stored = cache.keep_path(job.blocks, length, path if draft is one.draft else ())
        job.cached, job.fresh = length + stored, len(emitted) - stored
        cache.resize(job.blocks, job.cached)
        return Step(draft=draft, path=path, tokens=emitted, rows=rows)

    def _drop_leaving(self) -> None:
        while self._leaving:
            if (job := self._leaving[0]) in self._jobs:
                self.scheduler.remove(job)
                with fail_on_error(job):
                    self.speculation.release(job)
                del self._jobs[job]
            del self._leaving[0]


def _feed(one: ScheduledRequest) -> Feed:
    job = one.job
    tokens = job.request.tokens[job.cached : job.cached + one.count]
    scored = 1 + len(one.draft) if one.emits else 0
    also = job.scores.rows_within(job.cached + one.count) if job.scores else range(0)
    return Feed(tokens, job.cached, job.blocks, one.draft, scored, is_long=job.is_long, also_scored=also)
