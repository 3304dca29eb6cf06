"""Whether the passes of a draft model or head pay for their time."""

import statistics
from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeVar

from predictor.drafters.base import Order

PROBE_SHARE = 0.005  # of the time that may go to finding out whether a resting source has become useful
TIMED_PASSES = 8

T = TypeVar("T")
Offer = tuple[Order, float]  # with the tokens that it expects to gain from a pass


class Payoff:
    def __init__(self) -> None:
        self.seconds = 0.0
        """Of a pass: the median of the last few, so a cold start or a stall can't rest the source."""
        self._timed = deque([0.0], maxlen=TIMED_PASSES)
        self._probe_credit = 0.0

    def add_pass(self, seconds: float) -> None:
        self._timed.append(seconds)
        self.seconds = statistics.median_low(self._timed)

    def worth_a_pass(self, items: Sequence[T], offers: Sequence[Offer]) -> list[T]:
        """The items to run one more pass for, given each one's offer."""
        priced = [(order.terms.token_rate, gain) for order, gain in offers if order.terms.token_rate]
        pays = bool(priced) and sum(gain for _, gain in priced) > priced[0][0] * self.seconds
        return [
            item
            for item, (order, gain) in zip(items, offers, strict=True)
            if gain > 0 and (pays or not order.terms.token_rate)
        ]

    def choose(
        self, offers: Sequence[Offer], waking_seconds: Callable[[Order], float] = lambda _: 0.0
    ) -> list[Order]:
        """The orders to run a step's first pass for.

        Where time is free that is all, so that the source's record keeps up. Otherwise one that is too often
        wrong for its cost rests, but is still tried now and then, on the order that is quickest to wake it
        for.
        """
        offers = [(order, gain if order.terms.token_rate else 1.0) for order, gain in offers]
        chosen = self.worth_a_pass([order for order, _ in offers], offers)
        priced = [order for order, _ in offers if order.terms.token_rate]
        if priced and not any(order.terms.token_rate for order in chosen):
            self._probe_credit += PROBE_SHARE * len(priced) / priced[0].terms.token_rate
            probe = min(priced, key=waking_seconds)
            if (cost := self.seconds + waking_seconds(probe)) <= self._probe_credit:
                self._probe_credit -= cost
                chosen.append(probe)
        return chosen
