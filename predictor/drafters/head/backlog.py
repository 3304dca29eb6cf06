"""The target's hidden states that a head has yet to store."""

from predictor.runtime.hidden_states import HiddenStates


class Backlog:
    """One request's, for a run of positions."""

    def __init__(self) -> None:
        self.start = self.end = 0
        self.parts: list[HiddenStates] = []
        self.is_isolated = False
        self.last_step: tuple[int, HiddenStates] | None = None  # a preempted request does not read it again

    def add(self, start: int, hidden: HiddenStates) -> None:
        """Rows that don't join the run take its place."""
        if not self.start <= start <= self.end:
            self.start, self.end, self.parts = start, start, []
        if (count := start + len(hidden.rows) - self.end) > 0:
            self.parts.append(hidden.part(self.end - start, count))
            self.end += count

    def between(self, start: int, end: int) -> list[HiddenStates]:
        found, first = [], self.start
        for part in self.parts:
            if (low := max(start - first, 0)) < (high := min(end - first, len(part.rows))):
                found.append(part if high - low == len(part.rows) else part.part(low, high - low))
            first += len(part.rows)
        return found

    def drop_before(self, position: int) -> None:
        if (position := min(position, self.end)) > self.start:
            self.parts, self.start = self.between(position, self.end), position
