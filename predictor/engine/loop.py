"""The step loop that prefill, plain decoding, chains and trees all go through."""

import threading
import time
from collections.abc import Sequence

from predictor.engine.job import Job
from predictor.engine.scheduler import Scheduler, Turn
from predictor.engine.speculation import Speculation
from predictor.runtime.row import Row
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
        self._lock = threading.RLock()
        self._is_stepping = False
        self._leaving: list[Job] = []

    def add(self, job: Job) -> None:
        with self._lock:
            self.scheduler.waiting.append(job)

    def cancel(self, job: Job) -> None:
        with self._lock:
            # The garbage collector may close an abandoned stream in the middle of a step.
            self._leaving.append(job)
            if not self._is_stepping:
                self._drop_leaving()

    def step(self) -> None:
        with self._lock:
            self._is_stepping = True
            try:
                self._step()
            finally:
                self._is_stepping = False
                self._drop_leaving()

    def _step(self) -> None:
        started = time.perf_counter()
        turns = self.scheduler.reserve(self.speculation.draft(self.scheduler.schedule()))
        if not turns:
            return
        timed = [(job.stats, job.request.output_length > 0) for job in self.scheduler.running]
        logits = self.runner.logits([_feed(turn) for turn in turns])
        if emitting := [turn for turn in turns if turn.emits]:
            drafts = [(turn.job.request, turn.draft) for turn in emitting]
            rows = self.sampler.rows(logits, drafts, self.speculation.verifier.top_count)
            for turn, own_rows in zip(emitting, rows, strict=True):
                self._commit(turn, own_rows)
        for turn in turns:
            if not turn.emits:
                turn.job.cached += turn.count
        elapsed = time.perf_counter() - started
        for stats, had_token in timed:
            if had_token:
                stats.decode_s += elapsed
            else:
                stats.prefill_s += elapsed

    def _commit(self, turn: Turn, rows: Sequence[Row]) -> None:
        job, draft, cache = turn.job, turn.draft, self.runner.cache
        path, closing = self.speculation.verify(turn, rows)
        length = len(job.request.tokens)
        for parent, token in zip(
            [ROOT, *path], [*(draft.tokens[node] for node in path), closing], strict=True
        ):
            job.commit(token, rows[parent + 1].raw_logprob(token))
            if job.result:
                break
        accepted = min(len(job.request.tokens) - length, len(path))
        job.stats.steps += 1
        job.stats.drafted += len(draft)
        job.stats.accepted += accepted
        if job.result:
            self._leaving.append(job)
        else:
            cache.keep_path(job.blocks, length, path)
            job.cached = length + len(path)
            cache.resize(job.blocks, job.cached)
        self.speculation.observe(turn, accepted)

    def _drop_leaving(self) -> None:
        while self._leaving:
            job = self._leaving.pop()
            if self.scheduler.remove(job):
                self.speculation.release(job)


def _feed(turn: Turn) -> Feed:
    job = turn.job
    tokens = job.request.tokens[job.cached : job.cached + turn.count]
    return Feed(tokens, job.cached, job.blocks, turn.draft, scored=1 + len(turn.draft) if turn.emits else 0)
