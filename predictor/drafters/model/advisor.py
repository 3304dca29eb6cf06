"""A draft model on its own cache: keeps it in step with each request, and tracks whether it pays."""

import sys
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from predictor.drafters.base import Order
from predictor.models.decoder import Decoder
from predictor.runtime.row import Row, Rows, require_numbers
from predictor.runtime.runner import ModelRunner
from predictor.runtime.sampler import Sampler
from predictor.state.batch import Feed
from predictor.state.draft import Draft
from predictor.state.request import Request

TOP_COUNT = 6
MOST_NODES = 256  # that one request may store in a step
CHECKED_TOKENS = 8  # of those emitted since the model last ran, how many it is graded on
PROBE_SHARE = 0.005  # of the time that may go to finding out whether an idle model has become useful
PREFILL_CHUNK = 256
PROPOSAL_STREAM = 1 << 16  # of the keyed noise, apart from those that verifiers use

T = TypeVar("T")


class Record:
    """How often the model's guess was the emitted token: overall, and by how sure it was."""

    BINS = 10
    DECAY = 0.97

    def __init__(self) -> None:
        self.hit_rate = 0.7
        self._graded = 3
        # Each bin starts as if the model's own probability had held for a few guesses.
        self._hits = [4 * (index + 0.5) / self.BINS for index in range(self.BINS)]
        self._tries = [4.0] * self.BINS

    def confidence(self, sureness: float) -> float:
        index = self._bin(sureness)
        return self._hits[index] / self._tries[index]

    def add(self, sureness: float, is_hit: bool) -> None:
        self._graded += 1
        self.hit_rate += (is_hit - self.hit_rate) * max(1 / self._graded, 1 - self.DECAY)
        index = self._bin(sureness)
        self._hits[index] = self._hits[index] * 0.99 + is_hit
        self._tries[index] = self._tries[index] * 0.99 + 1

    def _bin(self, sureness: float) -> int:
        return min(int(sureness * self.BINS), self.BINS - 1)


@dataclass
class Seat:
    """One request's place in the draft model."""

    record: Record
    draw_is_shared: bool  # the target will draw with the very noise that the model's rows use
    graded: int  # tokens of the request up to which the model has been graded
    blocks: list[int] = field(default_factory=list)
    cached: int = 0
    is_stuck: bool = False  # on a token that the model lacks


def sureness(row: Row) -> float:
    """The model's own probability of its top token. It says nothing about which token is drawn."""
    return row.raw_top_probs[0]


class ModelAdvisor:
    def __init__(
        self,
        model: Decoder,
        target: ModelRunner,
        batch_size: int,
        end_tokens: Collection[int],
        draws_at_random: bool,
    ) -> None:
        """With `draws_at_random`, guesses have noise of their own, for a verifier that corrects for that."""
        self._context = min(model.config.context_length, target.context)
        self.vocabulary = model.config.vocab_size
        self._target_vocabulary = target.model.config.vocab_size
        block_size = target.cache.block_size
        # Whatever runs in the target's cache fits in this one, with its nodes.
        tokens = target.cache.room(()) + batch_size * (MOST_NODES + block_size)
        self._runner = ModelRunner(model, tokens, 1, block_size, memory=sys.maxsize)
        self._sampler = Sampler(
            model.ops, model.config.vocab_size, end_tokens, usable=self._target_vocabulary
        )
        self.draws_at_random = draws_at_random
        self._shared_record = Record()
        self.seats: dict[Request, Seat] = {}
        self._pass_seconds = 0.0
        self._row_seconds = 0.0
        self._probe_credit = 0.0
        self._is_idle = False

    def start(self, request: Request, is_isolated: bool) -> None:
        record = Record() if is_isolated else self._shared_record
        is_shared = not is_isolated and not request.settings.greedy
        self.seats[request] = seat = Seat(record, is_shared, request.prompt_length)
        if (
            not self._is_idle
            and self.room(request) > 0
            and len(request.tokens) <= self._runner.cache.room(seat.blocks)
        ):
            self._read(request, request.prompt_length - 1)

    def release(self, request: Request) -> None:
        self._runner.cache.resize(self.seats.pop(request).blocks, 0)

    def room(self, request: Request) -> int:
        """How many nodes the model could be fed after the request's tokens; -1 if not even those."""
        seat, vocabulary = self.seats[request], self.vocabulary
        if vocabulary < self._target_vocabulary and not seat.is_stuck:
            seat.is_stuck = max(request.tokens[seat.cached :], default=0) >= vocabulary
        return -1 if seat.is_stuck else min(self._context - len(request.tokens), MOST_NODES)

    def worth_a_pass(self, items: Sequence[T], offers: Sequence[tuple[Order, float]]) -> list[T]:
        """The items to run one more pass for, given each one's order and the tokens it expects to gain."""
        priced = [(order.terms.token_rate, gain) for order, gain in offers if order.terms.token_rate]
        pays = bool(priced) and sum(gain for _, gain in priced) > priced[0][0] * self._pass_seconds
        return [
            item
            for item, (order, gain) in zip(items, offers, strict=True)
            if gain > 0 and (pays or not order.terms.token_rate)
        ]

    def choose(self, orders: Sequence[Order], gains: Sequence[float]) -> list[Order]:
        """The orders to run the model for in this step, given what each expects from the first pass.

        A model that is too often wrong for its cost rests, but is still tried now and then.
        """
        able = [
            (order, gain) for order, gain in zip(orders, gains, strict=True) if self.room(order.request) >= 0
        ]
        # Where time is free the model always runs, so that its record keeps up.
        able = [(order, gain if order.terms.token_rate else 1.0) for order, gain in able]
        chosen = self.worth_a_pass([order for order, _ in able], able)
        priced = [order for order, _ in able if order.terms.token_rate]
        if not priced:
            return chosen
        best_gain = len(priced) * (self._shared_record.hit_rate - priced[0].terms.least_chance)
        self._is_idle = best_gain <= priced[0].terms.token_rate * self._pass_seconds
        if not any(order.terms.token_rate for order in chosen):
            self._probe_credit += PROBE_SHARE * len(priced) / priced[0].terms.token_rate
            probe = min(priced, key=lambda order: self._backlog(order.request))
            cost = self._pass_seconds + self._backlog(probe.request) * self._row_seconds
            if cost <= self._probe_credit:
                self._probe_credit -= cost
                chosen.append(probe)
        return chosen

    def catch_up(self, requests: Sequence[Request]) -> list[Rows]:
        """Feeds what was emitted since the model last ran, and grades it on that.

        The last of each request's rows is the one after its committed text.
        """
        self._evict_for(requests)
        feeds, drafts = [], []
        for request in requests:
            seat, tokens = self.seats[request], request.tokens
            known = max(seat.graded, len(tokens) - CHECKED_TOKENS)
            self._read(request, known - 1)
            self._runner.cache.resize(seat.blocks, len(tokens))
            checked = Draft(tokens[known:])
            feeds.append(Feed(tokens[known - 1 : known], known - 1, seat.blocks, checked, 1 + len(checked)))
            drafts.append((replace(request, tokens=tokens[:known]), checked))
        all_rows = self._run(feeds, drafts)
        for request, (_, checked), rows in zip(requests, drafts, all_rows, strict=True):
            seat = self.seats[request]
            seat.cached = seat.graded = len(request.tokens)
            for row, token in zip(rows, checked.tokens, strict=False):
                seat.record.add(sureness(row), self.guess(request, row) == token)
        return all_rows

    def extend(self, trees: Sequence[tuple[Request, Draft, int]]) -> list[Rows]:
        """After `catch_up`: each is a request, all its nodes so far, and how many of them are new.

        Returns the rows after the new ones.
        """
        feeds = []
        for request, tree, new in trees:
            blocks, length = self.seats[request].blocks, len(request.tokens)
            self._runner.cache.resize(blocks, length + len(tree))
            feeds.append(Feed((), length, blocks, tree, scored=new, stored_nodes=len(tree) - new))
        return self._run(feeds, [(request, tree) for request, tree, _ in trees])

    def guess(self, request: Request, row: Row) -> int:
        return row.drawn if self.seats[request].draw_is_shared or self.draws_at_random else row.top_tokens[0]

    def _backlog(self, request: Request) -> int:
        return len(request.tokens) - self.seats[request].cached

    def _run(self, feeds: Sequence[Feed], drafts: Sequence[tuple[Request, Draft]]) -> list[Rows]:
        started = time.perf_counter()
        counts = [feed.scored for feed in feeds]
        stream = PROPOSAL_STREAM if self.draws_at_random else 0
        rows = self._sampler.rows(
            self._runner.logits(feeds), drafts, [TOP_COUNT] * len(feeds), counts=counts, stream=stream
        )
        for own in rows:
            require_numbers(own)
        seconds = time.perf_counter() - started
        usual = self._pass_seconds or seconds
        self._pass_seconds = usual + 0.1 * (min(seconds, 2 * usual) - usual)
        return rows

    def _read(self, request: Request, end: int) -> None:
        """Fills the cache up to token `end`, without logits."""
        seat = self.seats[request]
        while seat.cached < end:
            started = time.perf_counter()
            chunk = request.tokens[seat.cached : min(end, seat.cached + PREFILL_CHUNK)]
            self._runner.cache.resize(seat.blocks, seat.cached + len(chunk))
            self._runner.logits([Feed(chunk, seat.cached, seat.blocks, scored=0)])
            seat.cached += len(chunk)
            if len(chunk) >= 16:  # fewer rows would measure the reading of the weights
                self._row_seconds = (time.perf_counter() - started) / len(chunk)

    def _evict_for(self, requests: Sequence[Request]) -> None:
        """The cache has room for all running requests and their nodes, but not beside preempted ones."""
        cache = self._runner.cache
        needed = sum(self._backlog(request) + MOST_NODES + cache.block_size for request in requests)
        for request, seat in reversed(self.seats.items()):
            if needed <= cache.room(()):
                break
            if request not in requests:
                cache.resize(seat.blocks, 0)
                seat.cached = 0
