"""A draft head at work: keeps what it reads for each request, and tracks whether it pays."""

import contextlib
import math
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from predictor.arguments import PredictorArgument
from predictor.drafters.base import Order, Step
from predictor.drafters.head.file import is_head, read_head
from predictor.drafters.head.network import HeadNetwork
from predictor.errors import PredictorError
from predictor.runtime.row import RAW_LOGPROB, TOKEN
from predictor.runtime.runner import ModelRunner
from predictor.state.draft import ROOT
from predictor.state.request import Request

LONGEST_REST = 32  # steps, after which a head that does not pay is tried again
TIMED_STEPS = 8


class Record:
    """How the head's best guesses at the next token have fared. It starts as if a few had been fair."""

    DECAY = 0.995

    def __init__(self) -> None:
        self._tries, self._hits, self._foretold = 20.0, 6.0, 6.0

    @property
    def hit_rate(self) -> float:
        return self._hits / self._tries

    @property
    def trust(self) -> float:
        """What the head's own probabilities must be multiplied by."""
        return self._hits / self._foretold

    def add(self, probability: float, is_hit: bool) -> None:
        self._tries = self._tries * self.DECAY + 1
        self._hits = self._hits * self.DECAY + is_hit
        self._foretold = self._foretold * self.DECAY + max(probability, 1e-3)


@dataclass
class Seat:
    record: Record
    hidden: Any = None  # of the row that gave the request's last token
    block: int = 0  # which of the last pass's is its own
    first_guess: tuple[int, float] | None = None


class HeadAdvisor:
    def __init__(self, network: HeadNetwork) -> None:
        self.block = network.block
        self.seats: dict[Request, Seat] = {}
        self._network = network
        self._records = {is_greedy: Record() for is_greedy in (False, True)}
        # What the last steps with the head took. The least counts, so a cold start or a stall can't rest it.
        self._seconds = deque([0.0], maxlen=TIMED_STEPS)
        self._rested = 0
        self._blocks: Any = None

    def start(self, request: Request, is_isolated: bool) -> None:
        self.seats[request] = Seat(Record() if is_isolated else self._records[request.settings.greedy])

    def observe(self, request: Request, step: Step) -> None:
        seat = self.seats[request]
        if seat.first_guess:
            token, probability = seat.first_guess
            seat.record.add(probability, token == step.tokens[0])
        seat.hidden, seat.first_guess = last_hidden(step), None

    def release(self, request: Request) -> None:
        del self.seats[request]

    def choose(self, orders: Sequence[Order], doubts: Sequence[float]) -> list[Order]:
        """The orders to run the head for, given the chance that each misses its next token without it."""
        priced = [
            (order, doubt) for order, doubt in zip(orders, doubts, strict=True) if order.terms.token_rate
        ]
        if priced:
            gain = sum(self.seats[order.request].record.hit_rate * doubt for order, doubt in priced)
            if gain <= priced[0][0].terms.token_rate * min(self._seconds) and self._rested < LONGEST_REST:
                self._rested += 1
                return [order for order in orders if not order.terms.token_rate]
            self._rested = 0
        return list(orders)

    @contextlib.contextmanager
    def drafting(self, requests: Sequence[Request]) -> Iterator[NDArray[Any]]:
        """Runs the head's one pass, and gives its `guesses` at each request's next token.

        All the time within the context counts as the head's cost.
        """
        started, seats = time.perf_counter(), [self.seats[request] for request in requests]
        last = [request.tokens[-1] for request in requests]
        self._blocks = self._network.blocks([seat.hidden for seat in seats], last)
        guesses = self._network.guesses(self._blocks, [(index, 0, token) for index, token in enumerate(last)])
        for index, seat in enumerate(seats):
            token, logprob = guesses.item(index, 0, TOKEN), guesses.item(index, 0, RAW_LOGPROB)
            seat.block, seat.first_guess = index, (int(token), math.exp(logprob))
        yield guesses
        self._seconds.append(time.perf_counter() - started)

    def guesses(self, places: Sequence[tuple[Request, int, int]]) -> NDArray[Any]:
        """While `drafting`: each place is a request, a position of its block, and the token before it."""
        indexed = [(self.seats[request].block, position, token) for request, position, token in places]
        return self._network.guesses(self._blocks, indexed)


def last_hidden(step: Step) -> NDArray[Any]:
    """[depths, hidden_size], of the row that gave the step's last token."""
    assert step.rows.hidden is not None
    states: NDArray[Any] = step.rows.hidden[[ROOT, *step.path][len(step.tokens) - 1] + 1]
    return states


def load_head(path: str, runner: ModelRunner) -> HeadAdvisor:
    """Also has the runner keep the hidden states that the head reads."""
    file = read_head(path, runner.decoder())
    runner.tap(file.depths)
    return HeadAdvisor(HeadNetwork(file, runner.decoder()))


def refuse_quantized_head(arguments: PredictorArgument) -> None:
    if arguments.draft_model_quant_type and is_head(str(arguments.draft_model_name_or_path)):
        raise PredictorError("a draft head always runs in 8 bits; leave out draft_model_quant_type")
