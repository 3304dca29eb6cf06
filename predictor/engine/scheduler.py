"""Decides which jobs take part in a pass, and gives them cache blocks."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise

from predictor.engine import scoring
from predictor.engine.job import Job
from predictor.engine.preambles import shared_length
from predictor.state.cache_groups import Branches
from predictor.state.draft import NO_DRAFT, Draft
from predictor.state.kv_cache import KVCache
from predictor.state.prefix_index import Prefix, Text

LEAST_SAVING = 8  # tokens, for which a snapshot of recurrent layers is worth taking
TEMPLATE_TAIL = 32  # the most tokens after its last message with which a template opens the answer


@dataclass
class ScheduledRequest:
    """One job's part in a step."""

    job: Job
    count: int  # committed tokens to feed
    emits: bool
    draft: Draft = NO_DRAFT
    is_isolated: bool = False  # its text depends on its draft, so only its own settings may cut that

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
    """Older running jobs come first. The oldest always fits, since every group has room for one context."""

    def __init__(
        self,
        cache: KVCache,
        batch_size: int,
        prefill_chunk_size: int,
        needs_whole_cache: Callable[[Job], bool] = lambda job: False,
    ) -> None:
        """A job that `needs_whole_cache` reuses only what a draft head has stored too."""
        self._cache = cache
        self._needs_whole_cache = needs_whole_cache
        self._shift = cache.head.shift if cache.head else 0
        self._batch_size = batch_size
        self._prefill_chunk_size = prefill_chunk_size
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []

    def add(self, job: Job) -> None:
        if job.preambles:
            job.preambles.note(job)
        self.waiting.append(job)

    def schedule(self) -> list[ScheduledRequest]:
        """Each has room for its text, and for what a drafter must write after that."""
        for job in [job for job in reversed(self.running) if job.has_outgrown_keys]:
            self._preempt(job)
        while self.waiting and self._admit_one():
            pass
        chunks, scheduled = self._share_prefill(), []
        for job in self.running:
            if job not in chunks:
                scheduled.append(ScheduledRequest(job, job.fresh, emits=True))
            elif count := chunks[job]:
                scheduled.append(
                    ScheduledRequest(job, count, emits=job.cached + count == len(job.request.tokens))
                )
        return self._fit(scheduled, lambda one: one.job.lookahead if one.is_decoding else 0)

    def _share_prefill(self) -> dict[Job, int]:
        """Half of a chunk goes to the shortest prompts and the rest to the oldest, so neither starves."""
        chunks = {job: 0 for job in self.running if job.backlog}
        budget = self._prefill_chunk_size
        if any(job.scores for job in chunks):
            budget = min(budget, scoring.MOST_ROWS)
        for jobs, reserved in ((sorted(chunks, key=lambda job: job.backlog), budget // 2), (chunks, 0)):
            for job in jobs:
                count = min(job.backlog - chunks[job], budget - reserved)
                chunks[job] += count
                budget -= count
        return chunks

    def reserve(self, scheduled: Sequence[ScheduledRequest]) -> list[ScheduledRequest]:
        """Those whose drafts fit. An isolated one gets all its room, and the others share what is left."""
        cache = self._cache
        for job in self.running:  # a drafter's own nodes have served
            cache.resize(job.blocks, min(len(job.request.tokens), len(job.blocks) * cache.block_size))
        placed = self._fit(scheduled, lambda one: len(one.draft.fed) if one.is_isolated else 0)
        for one in placed:
            if one.draft and not one.is_isolated:
                length = len(one.job.request.tokens)
                one.cut(cache.room(one.job.blocks) - length)
                cache.resize(one.job.blocks, length + len(one.draft))
        return placed

    def _fit(
        self, scheduled: Sequence[ScheduledRequest], further: Callable[[ScheduledRequest], int]
    ) -> list[ScheduledRequest]:
        """Gives each room for its text and some further slots. The newest jobs yield, and are left out."""
        cache, placed = self._cache, []
        for one in scheduled:
            job = one.job
            needed = min(len(job.request.tokens) + further(one), cache.total_blocks * cache.block_size)
            while job.blocks and needed > cache.room(job.blocks):
                self._preempt(self.running[-1])
            if job.blocks:
                cache.resize(job.blocks, needed)
                placed.append(one)
        return placed

    def advance(self, scheduled: Sequence[ScheduledRequest]) -> None:
        """After their pass: frees what only it read, except for what later prompts may want."""
        if not self._cache.pooled:
            return
        awaited = {id(job.prompt) for job in self.waiting}
        for one in scheduled:
            job, length = one.job, one.job.request.prompt_length
            if _is_cached(job):
                messages = self._boundaries(job)[:-1]  # the first is usually a system prompt's
                branches = Branches(
                    [*messages[:1], *messages[-1:], job.matched, job.preamble or 0, length], length
                )
            else:
                branches = Branches([length] if id(job.prompt) in awaited else ())
            self._cache.advance(job.blocks, job.cached, branches)

    def remove(self, job: Job) -> None:
        """Frees the job's place and blocks."""
        if job in self.running:
            self.running.remove(job)
            self._vacate(job)
        elif job in self.waiting:
            self.waiting.remove(job)
        others = chain(self.running, self.waiting)
        if not job.request.settings.cache_prompt and _scope(job) not in map(_scope, others):
            self._cache.forget(_scope(job))

    def restart(self, jobs: Sequence[Job]) -> None:
        """Starts again from an empty cache, whatever state the queues and the blocks were left in."""
        self._cache.reset()
        for job in jobs:
            job.blocks = []
            job.start_over()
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
            if len(job.request.tokens) <= self._cache.room_with(prefix, spare=len(self.running)):
                self._start(job, prefix)
                return True
        if unread:
            self.running.remove(idle := unread[-1])
            self._vacate(idle)
            idle.pause()
            self.waiting.append(idle)
        return bool(unread)

    def _is_ready(self, job: Job) -> bool:
        """A job waits for a sibling that is reading their prompt, and for any job reading its preamble."""
        last = job.request.prompt_length - 1
        if job.is_paused or any(donor.cached < last for donor in self._donors(job)):
            return False
        return not job.preamble or all(
            shared_length(job.prompt.token_ids, other.prompt.token_ids)
            < other.cached + self._cache.block_size
            for other in self.running
            if other.preamble and other.cached < other.preamble
        )

    def _donors(self, job: Job) -> list[Job]:
        """The running siblings whose keys it can share."""
        return [other for other in _siblings(job, self.running) if other.is_long == job.is_long]

    def _known_prefix(self, job: Job) -> Prefix:
        cache = self._cache
        for other in self.running if _is_cached(job) else ():
            if _scope(other) == _scope(job):  # its last block is still being written
                length = other.cached - other.cached % cache.block_size
                self._keep(other, length if other.preamble is None else min(length, other.preamble))

        text = Text(_scope(job), self._indexed_text(job), boundaries=self._boundaries(job))
        found = cache.prefixes.find(text.scope, text.tokens)._replace(text=text)
        if not job.request.output_length:
            job.matched = max(job.matched, found.length)
        shared = (Prefix(donor.blocks, job.request.prompt_length - 1, text) for donor in self._donors(job))
        prefixes = [self._stored(job, found), *(self._reusable(job, prefix) for prefix in shared)]
        return max(prefixes, key=lambda prefix: prefix.length)

    def _stored(self, job: Job, found: Prefix) -> Prefix:
        """The most that the job can reuse of what the index found."""
        cache, text, most = self._cache, found.text, _most_reusable(job)
        # The index is asked again, since the scope decides where a shorter match may end. A snapshot has a
        # rule of its own for that.
        while (stored := self._reusable(job, found)).length < min(found.length, most) and cache.pooled:
            found = cache.prefixes.find(text.scope, text.tokens[: stored.length])._replace(text=text)
        return stored

    def _reusable(self, job: Job, prefix: Prefix) -> Prefix:
        length = min(prefix.length, _most_reusable(job))
        if (head := self._cache.head) and self._needs_whole_cache(job):
            length = min(length, head.length(prefix.blocks))
        return self._cache.reusable(prefix._replace(length=length))

    def _public_reuse(self, job: Job, text: Text) -> int:
        """What it would reuse if it ended with its last message that a stored text has whole too.

        Anyone may store a guess without a scope, so this may not depend on how far one matched after that.
        """
        for end in reversed(text.boundaries):
            if end <= job.matched:
                start = Text(None, text.tokens[:end])
                if (found := self._cache.prefixes.find(None, start.tokens)).length == end:
                    return self._stored(job, found._replace(text=start)).length
        return 0

    def _start(self, job: Job, prefix: Prefix) -> None:
        self.waiting.remove(job)
        if not job.request.output_length:
            may_show = _scope(job) is not None or prefix.length == job.request.prompt_length - 1
            job.reused = prefix.length
            job.public_reuse = prefix.length if may_show else self._public_reuse(job, prefix.text)
        if self._cache.states:
            prefix = prefix._replace(text=prefix.text._replace(stops=self._stops(job, prefix.length)))
        self._cache.reuse(job.blocks, prefix)
        job.cached = prefix.length
        self._cache.resize(job.blocks, len(job.request.tokens))
        self._cache.tables[job.request] = job.blocks
        self.running.append(job)
        if job.caller is not None:  # its other jobs go to the back, so that callers alternate
            self.waiting = deque(sorted(self.waiting, key=lambda other: other.caller == job.caller))

    def _stops(self, job: Job, start: int) -> list[int]:
        """Where later prompts are likely to part from this one, so that a recurrent state is kept there."""
        length, messages = job.request.prompt_length, self._boundaries(job)[:-1]
        wanted = [length - 1] if _siblings(job, self.waiting) else []
        if _is_cached(job):
            if job.preamble is not None:  # others begin while its block is still being written
                shared = job.preamble - self._shift
                wanted += (shared - shared % self._cache.block_size, job.matched)
            else:
                wanted += (*messages[:1], *messages[-1:], job.matched)
                # The next turn may spell the opening of this answer otherwise, as when it drops the thoughts.
                if not messages or not 0 < length - messages[-1] <= TEMPLATE_TAIL:
                    wanted.append(length - LEAST_SAVING)
        stops = [start]
        for stop in sorted(wanted):
            if stops[-1] + LEAST_SAVING <= stop < length:
                stops.append(stop)
        return stops[1:]

    def _preempt(self, job: Job) -> None:
        self.running.remove(job)
        self._vacate(job)
        self.waiting.appendleft(job)

    def _vacate(self, job: Job) -> None:
        if _is_cached(job) or _siblings(job, self.waiting):
            kept = self._keep(job, job.cached)
            for states in self._cache.states:
                states.leave(job.blocks, kept)
        self._cache.resize(job.blocks, 0)
        self._cache.tables.pop(job.request, None)
        job.start_over()

    def _keep(self, job: Job, length: int) -> list[int]:
        """Offers the job's leading tokens to others, and returns them."""
        if job.preamble is not None and job.has_ended:
            length = min(length, job.preamble)
        # An answer that has ended is a whole message too.
        tokens = self._indexed_text(job)[:length]
        boundaries = [*self._boundaries(job), *([len(tokens)] if job.result else [])]
        if self._cache.head:
            self._cache.head.settle(job.request)
        self._cache.prefixes.add(_scope(job), job.blocks, tokens, boundaries)
        return tokens

    def _indexed_text(self, job: Job) -> list[int]:
        """Its tokens as the prefix index has them: each item is all that its slot adds to those before it.

        That is a pair of tokens if a head's slot depends on the next one too. A long text's are `~token`, so
        they match no short text's.
        """
        tokens = job.request.tokens
        if self._shift:
            tokens = [token << 32 | following for token, following in pairwise(tokens)]
        return [~token for token in tokens] if job.is_long else tokens

    def _boundaries(self, job: Job) -> list[int]:
        """The ends of its messages and then of its prompt, as counts of those items."""
        return [end - self._shift for end in (*job.prompt.boundaries, job.request.prompt_length)]


def _most_reusable(job: Job) -> int:
    """The rest of its text must be fed, to give logits."""
    most = len(job.request.tokens) - max(job.fresh, 1)
    return min(most, job.scores.next_row) if job.scores and job.scores.next_row is not None else most


def _siblings(job: Job, others: Iterable[Job]) -> list[Job]:
    """The other answers to the very same prompt, as with `n`."""
    return [other for other in others if other.prompt is job.prompt]


def _is_cached(job: Job) -> bool:
    """Whether other prompts may reuse its text."""
    return job.request.settings.cache_prompt or job.preambles is not None


def _scope(job: Job) -> Hashable:
    """Without cache_prompt, only its call's jobs or its siblings find its text, until the last one leaves."""
    return job.request.scope if job.request.settings.cache_prompt else job.preambles or id(job.prompt)
