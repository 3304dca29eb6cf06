"""Decides which jobs take part in a pass, and gives them cache blocks."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from predictor.engine.job import Job
from predictor.state.draft import NO_DRAFT, Draft, slots_of
from predictor.state.kv_cache import KVCache


@dataclass
class Turn:
    """One job's part in a step."""

    job: Job
    count: int  # committed tokens to feed
    emits: bool
    draft: Draft = NO_DRAFT
    may_cut: bool = True  # false where the text depends on the draft
    keeps_nodes: bool = True  # false where the draft's slots hold masks, and not the tokens that are accepted

    @property
    def is_decoding(self) -> bool:
        return self.emits and self.job.request.output_length > 0

    def cut(self, count: int) -> None:
        """Keeps at most `count` nodes, or none if that is fewer than the request finds worth verifying."""
        self.draft = self.draft.first(count)
        # Dropping a sampled draft for being short would make its first token depend on the later ones.
        if (
            len(self.draft) < self.job.request.settings.speculate_min_draft_token_num
            and not self.draft.distributions
        ):
            self.draft = NO_DRAFT


class Scheduler:
    """Older jobs come first. The oldest always fits, since a context is no longer than the cache."""

    def __init__(self, cache: KVCache, batch_size: int, prefill_chunk_size: int) -> None:
        self._cache = cache
        self._batch_size = batch_size
        self._prefill_chunk_size = prefill_chunk_size
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []

    def schedule(self) -> list[Turn]:
        while self.waiting and len(self.running) < self._batch_size and self._admits(self.waiting[0]):
            self._start(self.waiting.popleft())
        turns, budget = [], self._prefill_chunk_size
        for job in self.running:
            if not job.backlog:
                turns.append(Turn(job, job.fresh, emits=True))
            elif budget:
                count = min(job.backlog, budget)
                budget -= count
                turns.append(Turn(job, count, emits=job.cached + count == len(job.request.tokens)))
        return turns

    def reserve(self, turns: Sequence[Turn]) -> list[Turn]:
        """The turns that fit. Drafts that may be cut get what room is left; else the newest job yields."""
        cache, placed = self._cache, []
        for turn in turns:
            job = turn.job
            needed = len(job.request.tokens) + (0 if turn.may_cut else slots_of(turn.draft))
            while job.blocks and needed > cache.room(job.blocks):
                self._preempt()
            if job.blocks:
                cache.resize(job.blocks, needed)
                placed.append(turn)
        for turn in placed:
            if turn.draft and turn.may_cut:
                length = len(turn.job.request.tokens)
                turn.cut(cache.room(turn.job.blocks) - length)
                cache.resize(turn.job.blocks, length + len(turn.draft))
        return placed

    def remove(self, job: Job) -> bool:
        """Frees the job's place and blocks. False if it had already left."""
        for queue in (self.running, self.waiting):
            if job in queue:
                queue.remove(job)
                self._vacate(job)
                return True
        return False

    def _admits(self, job: Job) -> bool:
        # A spare block for each running job, so that a newcomer is not preempted at once.
        spare = len(self.running) * self._cache.block_size
        return len(job.request.tokens) + spare <= self._cache.room(job.blocks)

    def _preempt(self) -> None:
        job = self.running.pop()
        self._vacate(job)
        self.waiting.appendleft(job)

    def _start(self, job: Job) -> None:
        tokens = job.request.tokens
        if job.request.settings.cache_prompt:
            for other in self.running:  # their last blocks are still being written
                self._keep(other, other.cached - other.cached % self._cache.block_size)
            job.cached = self._cache.reuse_prefix(
                job.blocks, tokens[: -max(job.fresh, 1)]
            )  # the rest gives logits
            if not job.request.output_length:
                job.reused = job.cached
        self._cache.resize(job.blocks, len(tokens))
        self.running.append(job)

    def _vacate(self, job: Job) -> None:
        self._keep(job, job.cached)
        self._cache.resize(job.blocks, 0)
        job.cached = 0

    def _keep(self, job: Job, length: int) -> None:
        if job.request.settings.cache_prompt:
            self._cache.keep_prefix(job.blocks, job.request.tokens[:length])
