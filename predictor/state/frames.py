"""The frames that hold recurrent states: a running sequence's own, or a snapshot of some text's."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

from predictor.state.prefix_index import Text


class Snapshot(NamedTuple):
    frame: int
    length: int  # of the tokens in its state
    scope: Hashable
    # What a text must begin with. Without a scope that reaches to a boundary, as in the prefix index.
    key: list[int]


class Frames:
    """A snapshot counts as free unless a sequence has yet to read it. The least recently used goes first."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.touched = 0  # a frame takes memory from its first use
        self.reset()

    def reset(self) -> None:
        self._released = list(range(self.touched))
        self._snapshots: OrderedDict[int, Snapshot] = OrderedDict()  # by frame
        self._readers: Counter[int] = Counter()

    @property
    def free(self) -> int:
        unread = sum(frame not in self._readers for frame in self._snapshots)
        return self.total - self.touched + len(self._released) + unread

    def take(self) -> int:
        """One must be free."""
        if self._released:
            return heapq.heappop(self._released)
        if self.touched < self.total:
            self.touched += 1
            return self.touched - 1
        return self._snapshots.pop(
            next(frame for frame in self._snapshots if frame not in self._readers)
        ).frame

    def release(self, frame: int) -> None:
        heapq.heappush(self._released, frame)

    def keep(self, frame: int, length: int, text: Text) -> None:
        """A frame that was taken holds the state after that many of the text's tokens."""
        reach = length if text.scope is not None else next(end for end in text.boundaries if end >= length)
        self._snapshots[frame] = Snapshot(frame, length, text.scope, list(text.tokens[:reach]))

    def find(self, text: Text, most: int) -> Snapshot | None:
        """The longest of at most that many of the text's tokens."""
        tokens = text.tokens
        likely = (
            own
            for own in self._snapshots.values()
            if own.length <= most
            and own.scope == text.scope
            and len(own.key) <= len(tokens)
            and own.key[-1] == tokens[len(own.key) - 1]
        )
        longest_first = sorted(likely, key=lambda own: -own.length)
        return next((own for own in longest_first if own.key == list(tokens[: len(own.key)])), None)

    def hold(self, frame: int) -> None:
        """A snapshot stays as it is until each who holds it lets go."""
        self._snapshots.move_to_end(frame)
        self._readers[frame] += 1

    def let_go(self, frame: int) -> None:
        self._readers[frame] -= 1
        if not self._readers[frame]:
            del self._readers[frame]

    def forget(self, scope: Hashable) -> None:
        for own in [own for own in self._snapshots.values() if own.scope == scope]:
            if own.frame not in self._readers:
                self.release(self._snapshots.pop(own.frame).frame)
