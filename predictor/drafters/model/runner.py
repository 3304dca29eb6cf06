"""A draft model's passes: it reads along with the target, in its own groups of the target's cache."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from predictor.drafters._payoff import Offer, Payoff
from predictor.drafters._source import Chunk
from predictor.drafters.base import Order
from predictor.drafters.model.record import Record, sureness
from predictor.runtime.row import Row, Rows, require_numbers
from predictor.runtime.runner import ModelRunner
from predictor.runtime.sampler import Sampler
from predictor.state.batch import Feed
from predictor.state.cache_groups import TrailingGroup
from predictor.state.draft import NO_DRAFT, Draft
from predictor.state.request import Request

TOP_COUNT = 6
CHECKED_TOKENS = 8  # of those emitted since the model last ran, how many it is graded on
PROPOSAL_STREAM = 1 << 16  # of the keyed noise, apart from those that verifiers use


@dataclass
class RequestState:
    record: Record
    is_isolated: bool
    draw_is_shared: bool  # the target will draw with the very noise that the model's rows use
    graded: int  # tokens of the request up to which the model has been graded
    last_guess: tuple[float, int] | None = None  # its sureness and its guess of the token at `graded`
    is_stuck: bool = False  # on a token that the model lacks


class DraftRunner:
    def __init__(
        self, runner: ModelRunner, target_vocabulary: int, end_tokens: Collection[int], draws_at_random: bool
    ) -> None:
        """With `draws_at_random`, guesses have noise of their own, for a verifier that corrects for that."""
        self.runner = runner
        self.vocabulary = runner.model.config.vocab_size
        self.draws_at_random = draws_at_random
        self.payoff = Payoff()
        self.states: dict[Request, RequestState] = {}
        self._cache = runner.cache
        self._groups = [group for group in runner.groups if isinstance(group, TrailingGroup)]
        self._lacks_tokens = self.vocabulary < target_vocabulary
        self._sampler = Sampler(runner.ops, self.vocabulary, end_tokens, usable=target_vocabulary)
        self._chunk_size = runner.ops.prefill_chunk_size
        self._shared_record = Record()
        self._row_seconds = 0.0
        self._is_resting = False

    def read(self, chunks: Sequence[Chunk]) -> None:
        """As many tokens as the target has read. They are earlier ones if a rest has left it behind."""
        spans = []
        for request, start, end, *_ in () if self._is_resting else chunks:
            cached = self._cached(request)
            end = min(end, cached + end - start, self._first_fed(request))
            if cached < end and self._can_read(request, cached):
                spans.append((request, cached, end))
        self._read(spans)

    def start(self, request: Request, is_isolated: bool) -> None:
        record = Record() if is_isolated else self._shared_record
        is_shared = not is_isolated and not request.settings.greedy
        self.states[request] = RequestState(record, is_isolated, is_shared, request.prompt_length)

    def reserve(self, request: Request, nodes: int) -> int:
        """Makes room for up to that many nodes after the request's tokens, and returns how many."""
        blocks, length = self._cache.tables[request], len(request.tokens)
        nodes = min(nodes, min(self.runner.context, self._cache.room(blocks)) - length)
        self._cache.resize(blocks, max(length + nodes, len(blocks) * self._cache.block_size))
        return nodes

    def choose(self, offers: Sequence[Offer]) -> list[Order]:
        """The orders to draft for in this step. For one that is far behind, the model only reads a chunk."""
        offers = [(order, gain) for order, gain in offers if self._is_able(order.request)]
        if priced := [order.terms for order, _ in offers if order.terms.token_rate]:
            best_gain = len(priced) * (self._shared_record.hit_rate - priced[0].least_chance)
            self._is_resting = best_gain <= priced[0].token_rate * self.payoff.seconds

        def waking_seconds(order: Order) -> float:
            return (
                min(len(order.request.tokens) - self._cached(order.request), self._chunk_size)
                * self._row_seconds
            )

        ready, budget = [], self._chunk_size
        for order in self.payoff.choose(offers, waking_seconds):
            request = order.request
            cached, wanted = self._cached(request), self._first_fed(request)
            # An isolated request's draft may not depend on what the cache happens to hold.
            end = wanted if self.states[request].is_isolated else min(wanted, cached + budget)
            for start in range(cached, end, self._chunk_size):
                self._read([(request, start, min(start + self._chunk_size, end))])
            budget = max(budget - max(end - cached, 0), 0)
            if end == wanted:
                ready.append(order)
        return ready

    def catch_up(self, requests: Sequence[Request]) -> list[Rows]:
        """After `choose`: feeds the last tokens that were emitted, and grades the model on them.

        The last of each request's rows is the one after its committed text.
        """
        feeds, drafts = [], []
        for request in requests:
            tokens, start = request.tokens, self._first_fed(request)
            feeds.append(self._feed(request, start, len(tokens), NO_DRAFT, scored=len(tokens) - start))
            drafts.append((replace(request, tokens=tokens[: start + 1]), Draft(tokens[start + 1 :])))
        all_rows = self._run(feeds, drafts)
        for request, feed, rows in zip(requests, feeds, all_rows, strict=True):
            state, length = self.states[request], len(request.tokens)
            guesses = [(sureness(row), self.guess(request, row)) for row in rows]
            first = state.last_guess if state.graded == feed.start else None
            for guessed, token in zip([first, *guesses], feed.tokens, strict=False):
                if guessed:
                    state.record.add(guessed[0], guessed[1] == token)
            state.graded, state.last_guess = length, guesses[-1]
            self._note_written(feed.blocks, feed.start, length)
        return all_rows

    def extend(self, trees: Sequence[tuple[Request, Draft, int]]) -> list[Rows]:
        """After `catch_up` and `reserve`: each is a request, all its nodes so far, and how many are new.

        Returns the rows after the new ones.
        """
        feeds = [
            self._feed(request, len(request.tokens), len(request.tokens), tree, new, len(tree) - new)
            for request, tree, new in trees
        ]
        return self._run(feeds, [(request, tree) for request, tree, _ in trees])

    def guess(self, request: Request, row: Row) -> int:
        return row.drawn if self.states[request].draw_is_shared or self.draws_at_random else row.top_tokens[0]

    def _feed(
        self, request: Request, start: int, end: int, draft: Draft, scored: int, stored_nodes: int = 0
    ) -> Feed:
        blocks, is_long = self._cache.tables[request], self.runner.long_rope.is_long(len(request.tokens))
        if self.runner.states:  # nodes that its log had no room for are fed again
            stored_nodes = min(stored_nodes, self.runner.states.logged(blocks))
        return Feed(request.tokens[start:end], start, blocks, draft, scored, stored_nodes, is_long)

    def _cached(self, request: Request) -> int:
        """Where its next pass can start."""
        blocks, states = self._cache.tables[request], self.runner.states
        length = self._groups[0].length(blocks)
        return states.seek(blocks, min(length, self._first_fed(request))) if states else length

    def _note_written(self, blocks: Sequence[int], start: int, end: int) -> None:
        for group in self._groups:
            group.note_written(blocks, start, end)

    def _first_fed(self, request: Request) -> int:
        """By `catch_up`. No other pass reads that far, since a recurrent model can't go back over a token."""
        state, length = self.states.get(request), len(request.tokens)
        unread = state.graded if state and state.last_guess else request.prompt_length - 1
        return min(max(unread, length - 1 - CHECKED_TOKENS), length - 1)

    def _can_read(self, request: Request, start: int) -> bool:
        lacks_one = self._lacks_tokens and max(request.tokens[start:], default=0) >= self.vocabulary
        return len(request.tokens) <= self.runner.context and not lacks_one

    def _is_able(self, request: Request) -> bool:
        state = self.states[request]
        state.is_stuck = state.is_stuck or not self._can_read(
            request, self._cached(request) if self._lacks_tokens else 0
        )
        return not state.is_stuck

    def _run(self, feeds: Sequence[Feed], drafts: Sequence[tuple[Request, Draft]]) -> list[Rows]:
        started = time.perf_counter()
        counts = [feed.scored for feed in feeds]
        stream = PROPOSAL_STREAM if self.draws_at_random else 0
        rows = self._sampler.rows(
            self.runner.logits(feeds), drafts, [TOP_COUNT] * len(feeds), counts=counts, stream=stream
        )
        for own in rows:
            require_numbers(own)
        self.payoff.add_pass(time.perf_counter() - started)
        return rows

    def _read(self, spans: Sequence[tuple[Request, int, int]]) -> None:
        """One pass without logits, over each request's tokens from a start to an end."""
        if not spans:
            return
        started, tables = time.perf_counter(), self._cache.tables
        self.runner.logits([self._feed(*span, NO_DRAFT, scored=0) for span in spans])
        for request, start, end in spans:
            self._note_written(tables[request], start, end)
        if (
            rows := sum(end - start for _, start, end in spans)
        ) >= 16:  # fewer would time the weights' reading
            self._row_seconds = (time.perf_counter() - started) / rows
