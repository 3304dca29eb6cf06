"""The one way in which every peer's answer is timed."""

import time
from collections.abc import Sequence
from typing import Any


class Stopwatch:
    """Runs from its creation. Give it each step's tokens as they come."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self._times = [time.perf_counter()]

    def emit(self, tokens: Sequence[int]) -> None:
        self._times.append(time.perf_counter())
        self.tokens += tokens

    def result(self) -> dict[str, Any]:
        started, first, last = self._times[0], self._times[1], self._times[-1]
        return {"answers": [self.tokens], "first_s": first - started, "decode_s": last - first}
