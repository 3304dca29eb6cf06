"""The time of a pass by its row count, learnt while running."""

import bisect
import functools
import itertools
import math

KNOTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256)
NOISE = 0.08**2  # variance of the log ratio of two like passes
DRIFT = 0.004**2  # what a slope's variance gains with each pass
MOST_DOUBT = 0.25**2
OPTIMISM = 0.5  # standard deviations by which a slope is lowered, so that untried sizes get tried


@functools.cache
def _locate(rows: int) -> tuple[int, float]:
    """The segment that holds this row count, and how far into it that is, in log rows."""
    segment = bisect.bisect_right(KNOTS, rows) - 1
    return segment, math.log(rows / KNOTS[segment])


_WIDTHS = [math.log(high / low) for low, high in itertools.pairwise(KNOTS)]


class CostCurve:
    """log(seconds) is a level plus a piecewise linear function of log(rows).

    The level moves with the context length and the machine's load, so the slopes learn only from the ratio of
    one pass to the next, in which it cancels. Each slope is a scalar Kalman filter.
    """

    def __init__(self) -> None:
        # Flat at first and in proportion to the rows in the end, as on any machine.
        self._slopes = [rows / (rows + 16) for rows in KNOTS]
        self._doubts = [MOST_DOUBT] * len(KNOTS)
        self._level = 0.0
        self._last: tuple[int, int, float] | None = None
        self._passes = 0
        self._refresh()

    @property
    def is_measured(self) -> bool:
        return self._last is not None

    def seconds(self, rows: int) -> float:
        segment, depth = _locate(rows)
        return math.exp(self._level + self._heights[segment] + self._hopeful[segment] * depth)

    def add(self, requests: int, rows: int, seconds: float) -> None:
        logged = math.log(max(seconds, 1e-9))
        self._passes += 1
        if self._last and self._last[0] == requests and self._last[1] != rows:
            (few, before), (many, after) = sorted([self._last[1:], (rows, logged)])
            self._learn(few, many, after - before)
        if self._passes % 16 == 0:
            self._doubts = [min(doubt + 16 * DRIFT, MOST_DOUBT) for doubt in self._doubts]
        if self._passes < 32 or self._passes % 4 == 0:
            self._refresh()
        miss = logged - math.log(self.seconds(rows))
        self._level += 0.25 * max(-0.5, min(miss, 0.5)) if self._last else miss
        self._last = (requests, rows, logged)

    def _learn(self, few: int, many: int, rise: float) -> None:
        (first, entered), (last, left) = _locate(few), _locate(many)
        spans = [*_WIDTHS[first:last], left]
        spans[0] -= entered
        miss, variance = rise, NOISE
        for segment, span in enumerate(spans, first):
            miss -= self._slopes[segment] * span
            variance += self._doubts[segment] * span * span
        limit = 2 * math.sqrt(variance)  # a pass that lost its core must not bend the curve
        is_surprise, miss = abs(miss) > limit, max(-limit, min(miss, limit))
        for segment, span in enumerate(spans, first):
            gain = self._doubts[segment] * span / variance
            self._slopes[segment] += gain * miss
            if not is_surprise:  # else the curve may still be far off
                self._doubts[segment] *= 1 - gain * span

    def _refresh(self) -> None:
        pairs = zip(self._slopes, self._doubts, strict=True)
        self._hopeful = [max(0.01, slope - OPTIMISM * doubt**0.5) for slope, doubt in pairs]
        self._heights = [0.0, *itertools.accumulate(map(float.__mul__, self._hopeful, _WIDTHS))]
