"""The group of a model's recurrent layers, whose state can't be cut back.

A sequence's frame holds only committed text. A draft's rows work on scratch copies, and leave their small
inputs in a log, from which the next pass replays the accepted ones.
"""

import contextlib
import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from predictor.errors import PredictorError
from predictor.ops.interface import Ops
from predictor.ops.operands import NOWHERE, Recurrence, StateShape, level
from predictor.state.batch import Feed
from predictor.state.frames import Frames
from predictor.state.prefix_index import Text


@dataclass
class _Sequence:
    frame: int
    text: Text
    place: int = NOWHERE  # of its state: its frame, or a snapshot that it holds
    stored: int = 0  # tokens in that state
    accepted: list[int] = field(default_factory=list)  # the log's entries of the tokens after those
    nodes: list[int] = field(default_factory=list)  # and of the leading nodes of its last draft

    @property
    def length(self) -> int:
        return self.stored + len(self.accepted)


class StateGroup:
    """As in the other groups, a sequence is known by its block table."""

    def __init__(self, ops: Ops, shape: StateShape, frames: int, entries: int, trails: bool = False) -> None:
        """One that `trails` is a drafter's: it has no say in prefixes, and reads accepted tokens anew."""
        self.trails = trails
        self.frames = Frames(frames)
        self._ops, self._shape, self._entries = ops, shape, entries
        self._memory = ops.new_states(frames, shape.frame), ops.new_states(entries, shape.entry)
        self._touched_entries = 0
        self.reset()

    def reset(self) -> None:
        self.frames.reset()
        self._sequences: dict[int, _Sequence] = {}  # by the identity of a table
        self._free_entries = list(range(self._entries))

    @property
    def touched_bytes(self) -> int:
        return 4 * (self.frames.touched * self._shape.frame + self._touched_entries * self._shape.entry)

    def reusable(self, text: Text, most: int) -> int:
        """The most leading tokens, up to that, after which a sequence can go on."""
        return found.length if (found := self.frames.find(text, most)) else 0

    def begin(self, blocks: Sequence[int], text: Text, most: int) -> None:
        """A new sequence starts from its best snapshot. A frame must be free, if only that very one."""
        found = self.frames.find(text, most)
        if found:  # so that it is the last to be taken
            self.frames.hold(found.frame)
            self.frames.let_go(found.frame)
        own = self._sequences[id(blocks)] = _Sequence(self.frames.take(), text)
        if found:
            self._move(own, found.frame, found.length)

    def resize(self, blocks: Sequence[int], count: int) -> None:
        """A table that has blocks has a frame."""
        if count and id(blocks) not in self._sequences:
            self.begin(blocks, Text(), 0)
        elif not count and (own := self._sequences.pop(id(blocks), None)):
            self._void(own)
            self.frames.release(own.frame)

    def leave(self, blocks: Sequence[int], tokens: Sequence[int]) -> None:
        """The sequence ends, having stored these tokens, and its frame becomes a snapshot."""
        own = self._sequences.get(id(blocks))
        if own and own.place == own.frame and own.stored <= len(tokens):
            text, length = Text(own.text.scope, tokens, boundaries=[len(tokens)]), own.stored
            if self.reusable(text, length) < length:
                self._void(self._sequences.pop(id(blocks)))
                self.frames.keep(own.frame, length, text)

    def seek(self, blocks: Sequence[int], most: int) -> int:
        """The tokens in the sequence's state. If that is over `most`, it first goes back to a snapshot."""
        own = self._sequences[id(blocks)]
        if own.length > most:
            self._void(own)
            if found := self.frames.find(own.text, most):
                self._move(own, found.frame, found.length)
        return own.length

    def logged(self, blocks: Sequence[int]) -> int:
        """How many leading nodes of the sequence's last draft the log had room for."""
        return len(self._sequences[id(blocks)].nodes)

    def keep_path(self, blocks: Sequence[int], path: Sequence[int]) -> None:
        """These nodes, which were all logged, are accepted."""
        own = self._sequences[id(blocks)]
        own.accepted += [own.nodes[node] for node in path]
        self._free(set(own.nodes).difference(own.accepted))
        own.nodes = []

    @contextlib.contextmanager
    def for_pass(self, feeds: Sequence[Feed], feed_rows: Sequence[range]) -> Iterator[Recurrence]:
        """If the pass fails, its sequences have no state, and nothing that it wrote is kept."""
        sequences = [self._sequences[id(feed.blocks)] for feed in feeds]
        for own, feed in zip(sequences, feeds, strict=True):
            if self.seek(feed.blocks, feed.start) != feed.start:
                raise PredictorError(
                    "the cache has no room for a second recurrent state; raise kv_cache_memory"
                )
            self._free(own.nodes[feed.stored_nodes :])
            del own.nodes[feed.stored_nodes :]
        steps: list[int] = []
        snapshots = [self._frames_for_stops(own, feed) for own, feed in zip(sequences, feeds, strict=True)]
        try:
            planned = zip(sequences, feeds, feed_rows, snapshots, strict=True)
            places = [self._plan(number, *one, steps) for number, one in enumerate(planned)]
            yield Recurrence(*self._memory, self._ops.tensor(np.array(steps, np.int32).reshape(-1, 5)))
        except Exception:
            for own, frames in zip(sequences, snapshots, strict=True):
                self._void(own)
                for frame in frames.values():
                    self.frames.release(frame)
            raise
        for own, feed, frames, place in zip(sequences, feeds, snapshots, places, strict=True):
            for length, frame in frames.items():
                self.frames.keep(frame, length, own.text)
            self._move(own, place, feed.start + len(feed.tokens))

    def _frames_for_stops(self, own: _Sequence, feed: Feed) -> dict[int, int]:
        """By the length of the snapshot that each will hold. The last stops are the likeliest."""
        end, frames = feed.start + len(feed.tokens), {}
        for stop in reversed(own.text.stops):
            if feed.start < stop <= end and self.frames.free and self.reusable(own.text, stop) < stop:
                frames[stop] = self.frames.take()
        return frames

    def _plan(
        self,
        number: int,
        own: _Sequence,
        feed: Feed,
        rows: range,
        snapshots: dict[int, int],
        steps: list[int],
    ) -> int:
        """Adds the feed's steps, and returns the place that they leave the committed text's state in."""
        place, frame = own.place, own.frame
        for entry in own.accepted:
            steps += (number, -1, entry, place, place := frame)
        for length, row in enumerate(rows[: len(feed.tokens)], feed.start + 1):
            steps += (number, row, -1, place, place := snapshots.get(length, frame))
        if draft := feed.draft:
            assert len(own.nodes) == feed.stored_nodes
            free, first_row = self._free_entries, rows.stop - len(draft)
            own.nodes += [heapq.heappop(free) for _ in range(min(len(draft) - len(own.nodes), len(free)))]
            self._touched_entries = max(self._touched_entries, max(own.nodes, default=-1) + 1)
            for node, before, after in _walk(draft.parents, feed.stored_nodes, place):
                entry = own.nodes[node] if node < len(own.nodes) else -1
                steps += (number, first_row + node if node >= feed.stored_nodes else -1, entry, before, after)
        return place

    def _move(self, own: _Sequence, place: int, stored: int) -> None:
        """Its state is now there, with all that it had accepted."""
        if place not in (NOWHERE, own.frame):
            self.frames.hold(place)
        if own.place not in (NOWHERE, own.frame):
            self.frames.let_go(own.place)
        self._free(own.accepted)
        own.place, own.stored, own.accepted = place, stored, []

    def _void(self, own: _Sequence) -> None:
        self._move(own, NOWHERE, 0)
        self._free(own.nodes)
        own.nodes = []

    def _free(self, entries: Sequence[int] | set[int]) -> None:
        for entry in entries:
            heapq.heappush(self._free_entries, entry)


def _walk(parents: Sequence[int], first: int, committed: int) -> Iterator[tuple[int, int, int]]:
    """The nodes from `first` on and their ancestors, depth first, each with the places before and after it.

    A node's largest subtree goes last, and overwrites its state. So n nodes use at most 1 + log2(n) levels.
    """
    sizes, children = [1] * (len(parents) + 1), [list[int]() for _ in range(len(parents) + 1)]
    for node in reversed(range(len(parents))):  # ROOT is -1, and has the lists' last item
        if node >= first or children[node]:
            children[parents[node]].append(node)
            sizes[parents[node]] += sizes[node]
    waiting = [(node, committed, 0) for node in children[-1]]
    while waiting:
        node, before, depth = waiting.pop()
        below = sorted(children[node], key=sizes.__getitem__, reverse=True)
        yield node, before, level(depth) if below else NOWHERE
        waiting += [(child, level(depth), depth + (rank > 0)) for rank, child in enumerate(below)]
