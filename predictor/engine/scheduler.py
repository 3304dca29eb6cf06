"""Decides which jobs take part in a pass, and gives them cache blocks."""

from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from predictor.engine.job import Job
from predictor.state.draft import NO_DRAFT, Draft, slots_of
from predictor.state.kv_cache import KVCache
from predictor.state.prefix_index import Prefix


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
    """Older running jobs come first. The oldest always fits, since a context is no longer than the cache."""

    def __init__(self, cache: KVCache, batch_size: int, prefill_chunk_size: int) -> None:
        self._cache = cache
        self._batch_size = batch_size
        self._prefill_chunk_size = prefill_chunk_size
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []

    def schedule(self) -> list[Turn]:
        while self.waiting and self._admit_one():
            pass
        chunks, turns = self._share_prefill(), []
        for job in self.running:
            if job not in chunks:
                turns.append(Turn(job, job.fresh, emits=True))
            elif count := chunks[job]:
                turns.append(Turn(job, count, emits=job.cached + count == len(job.request.tokens)))
        return turns

    def _share_prefill(self) -> dict[Job, int]:
        """Half of a chunk goes to the shortest prompts and the rest to the oldest, so neither starves."""
        chunks = {job: 0 for job in self.running if job.backlog}
        budget = self._prefill_chunk_size
        for jobs, reserved in ((sorted(chunks, key=lambda job: job.backlog), budget // 2), (chunks, 0)):
            for job in jobs:
                count = min(job.backlog - chunks[job], budget - reserved)
                chunks[job] += count
                budget -= count
        return chunks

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

    def remove(self, job: Job) -> None:
        """Frees the job's place and blocks."""
        for queue in (self.running, self.waiting):
            if job in queue:
                queue.remove(job)
                self._vacate(job)
        if not job.request.settings.cache_prompt and not _twins(job, [*self.running, *self.waiting]):
            self._cache.forget(_scope(job))

    def restart(self, jobs: Sequence[Job]) -> None:
        """Starts again from an empty cache, whatever state the queues and the blocks were left in."""
        self._cache.reset()
        for job in jobs:
            job.blocks, job.cached = [], 0
        self.running, self.waiting = [], deque(jobs)

    def _admit_one(self) -> bool:
        """Starts the next job, or frees the place of an unread stream for it. False if it must wait."""
        unread = [job for job in self.running if job.is_unread]
        is_full = len(self.running) >= self._batch_size
        job = None if is_full and not unread else next(filter(self._is_ready, self.waiting), None)
        if job is None:
            return False
        if not is_full:
            prefix = self._known_prefix(job)
            # A spare block for each running job, so that a newcomer is not preempted at once.
            spare = len(self.running) * self._cache.block_size
            if len(job.request.tokens) + spare <= self._cache.room_with(prefix):
                self._start(job, prefix)
                return True
        if unread:
            self.running.remove(idle := unread[-1])
            self._vacate(idle)
            idle.pause()
            self.waiting.append(idle)
        return bool(unread)

    def _is_ready(self, job: Job) -> bool:
        """A job waits for a twin that is reading their prompt."""
        last = job.request.prompt_length - 1
        return not job.is_paused and all(twin.cached >= last for twin in _twins(job, self.running))

    def _known_prefix(self, job: Job) -> Prefix:
        tokens = job.request.tokens
        for other in self.running if job.request.settings.cache_prompt else ():
            if _scope(other) == _scope(job):  # its last block is still being written
                self._keep(other, other.cached - other.cached % self._cache.block_size)
        known = [self._cache.prefixes.find(_scope(job), tokens)]
        known += [Prefix(twin.blocks, job.request.prompt_length - 1) for twin in _twins(job, self.running)]
        blocks, length = max(known, key=lambda prefix: prefix.length)
        return Prefix(blocks, min(length, len(tokens) - max(job.fresh, 1)))  # the rest gives logits

    def _start(self, job: Job, prefix: Prefix) -> None:
        self.waiting.remove(job)
        job.cached = self._cache.reuse(job.blocks, prefix)
        if not job.request.output_length:
            job.reused = job.cached
        self._cache.resize(job.blocks, len(job.request.tokens))
        self.running.append(job)
        if job.caller is not None:  # its other jobs go to the back, so that callers take turns
            self.waiting = deque(sorted(self.waiting, key=lambda other: other.caller == job.caller))

    def _preempt(self) -> None:
        job = self.running.pop()
        self._vacate(job)
        self.waiting.appendleft(job)

    def _vacate(self, job: Job) -> None:
        if job.request.settings.cache_prompt or _twins(job, self.waiting):
            self._keep(job, job.cached)
        self._cache.resize(job.blocks, 0)
        job.cached = 0

    def _keep(self, job: Job, length: int) -> None:
        # An answer that has ended is a whole message too.
        boundaries = [*job.prompt.boundaries, job.request.prompt_length, *([length] if job.result else [])]
        self._cache.prefixes.add(_scope(job), job.blocks, job.request.tokens[:length], boundaries)


def _twins(job: Job, others: Iterable[Job]) -> list[Job]:
    """The other answers to the very same prompt, as with `n`."""
    return [other for other in others if other.prompt is job.prompt]


def _scope(job: Job) -> Hashable:
    """Without cache_prompt, only a job's twins can find its text, and only until the last of them leaves."""
    return job.request.scope if job.request.settings.cache_prompt else id(job.prompt)
