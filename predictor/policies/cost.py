"""Verifies the rows that give the most expected tokens a second, over the whole batch."""

import itertools
from collections.abc import Sequence

from predictor.drafters.base import Terms
from predictor.policies._cost_curve import CostCurve
from predictor.policies.base import DraftPolicy, Pass, PolicyEntry
from predictor.state.draft import UNRATED, Draft

# An isolated request may not depend on timing, so it verifies what is at least this likely.
ISOLATED = Terms(least_chance=0.15)
LONGEST_RUT = 32  # passes of one size, after which another is tried


class Cost(DraftPolicy):
    def __init__(self) -> None:
        self.curve = CostCurve()
        self._terms = Terms(least_chance=0.05)
        self._requests = 1
        # Running means over the last few dozen steps.
        self._tokens = self._seconds = self._rows = self._steps = 0.0
        # For drafters without confidences: the one assumed, and the tokens that it foretold in this step.
        self._confidence = UNRATED
        self._foretold: float | None = None
        self._passes = 0
        self._last_rows = self._rut = self._probes = 0

    def size(self, draft: Draft) -> int:
        chances = draft.chances(UNRATED)
        return next(
            (node for node, chance in enumerate(chances) if chance < ISOLATED.least_chance), len(draft)
        )

    def size_batch(self, drafts: Sequence[Draft], other_rows: int, drafting_seconds: float) -> list[int]:
        # A node is no better than those before it in its draft, since they have to be taken with it.
        nodes = [
            (chance, index)
            for index, draft in enumerate(drafts)
            for chance in itertools.accumulate(draft.chances(self._confidence), min)
        ]
        if len(drafts) > 1:
            nodes.sort(reverse=True)
        seconds = self.curve.seconds
        drafting = drafting_seconds if self.curve.is_measured else 0.0
        sure = tokens = float(min(other_rows, max(self._requests, len(drafts))))
        best_rate, taken = tokens / (seconds(other_rows) + drafting), 0
        for count, (chance, _) in enumerate(nodes, 1):
            tokens += chance
            rate = tokens / (seconds(other_rows + count) + drafting)
            if rate > best_rate:
                best_rate, taken = rate, count
        taken = self._vary(taken, len(nodes), other_rows)
        if any(draft.confidences is None for draft in drafts):
            self._foretold = sure + sum(chance for chance, _ in nodes[:taken])
        counts = [0] * len(drafts)
        for _, index in nodes[:taken]:
            counts[index] += 1
        return counts

    def _vary(self, taken: int, offered: int, other_rows: int) -> int:
        """The curve learns only when the row count changes, so a long run of one count is broken."""
        rows = other_rows + taken
        self._rut, self._last_rows = self._rut + 1 if rows == self._last_rows else 0, rows
        if self._rut < min(2 + self._probes, LONGEST_RUT):
            return taken
        self._rut, self._probes = 0, self._probes + 1
        if taken and (self._probes % 2 or taken == offered):
            thirds = (
                1 if self._probes % 4 == 1 else 2
            )  # far enough, at times, to get below a step in the cost
            return max(0, rows * thirds // 3 - other_rows)
        return min(offered, taken + max(1, rows // 3))

    def terms(self, is_isolated: bool) -> Terms:
        return ISOLATED if is_isolated else self._terms

    def observe(self, finished: Pass) -> None:
        self.curve.add(finished.requests, finished.rows, finished.seconds)
        if self._foretold is not None:
            # With nothing verified there is nothing to learn from, so hope creeps back until something is.
            surprise = (finished.tokens - self._foretold) / self._foretold
            nudge = 0.03 * min(surprise, 2) if finished.rows > finished.requests else 0.0005
            self._confidence, self._foretold = max(0.01, min(self._confidence + nudge, 0.97)), None
        keep = 0.95 if finished.requests == self._requests else 0.0
        self._requests = finished.requests
        self._steps = keep * self._steps + 1
        self._rows = keep * self._rows + finished.rows
        self._tokens = keep * self._tokens + finished.tokens
        self._seconds = keep * self._seconds + finished.seconds + finished.drafting_seconds
        self._passes += 1
        if self._steps < 8 or self._passes % 4 == 0:
            self._reprice()

    def _reprice(self) -> None:
        rate = self._tokens / self._seconds
        # The mean cost of a row up to somewhat past the usual count, taken low so that enough is proposed.
        extra = max(2, round(1.3 * self._rows / self._steps) - self._requests)
        row_seconds = (
            self.curve.seconds(self._requests + extra) - self.curve.seconds(self._requests)
        ) / extra
        self._terms = Terms(least_chance=max(0.012, min(0.7 * rate * row_seconds, 0.6)), token_rate=rate)


ENTRY = PolicyEntry(lambda _: Cost())
