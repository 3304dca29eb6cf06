"""The group of layers with a sliding window, which gives a block back once no row can read it."""

import heapq
import sys
from collections import Counter, OrderedDict
from collections.abc import Sequence

import numpy as np

from predictor.ops.interface import Ops
from predictor.ops.operands import Cache, CacheShape
from predictor.state.batch import Feed
from predictor.state.cache_groups import Branches, Move, PooledGroup
from predictor.state.prefix_index import Prefix

# The kernels read from a multiple of this on (on CUDA, of half of it), and give the values before the window
# a weight of 0. A NaN there would survive that, so those slots are held too.
KEY_CHUNK = 128


def window_blocks(shape: CacheShape) -> int:
    """The most blocks that a sequence holds for the tokens before a pass.

    One is for a chunk that begins within a block, and one is the margin of `WindowGroup.advance`.
    """
    return -(-(shape.window + KEY_CHUNK) // shape.block_size) + 2


class WindowGroup(PooledGroup):
    """Its own blocks are called frames here. A frame stores a block of the cache, for all who share that.

    A sequence holds the frames of one run of its table: from the start of its window to the table's end, or
    as far as a pass can reach. A frame that nobody holds is released, or else stays with its block as a kept
    one, which counts as free.
    """

    def __init__(self, ops: Ops, shape: CacheShape, blocks: int, pass_blocks: int) -> None:
        """`pass_blocks` cover the most rows that a sequence has in one pass."""
        super().__init__(ops, shape, blocks)
        self.longest_run = window_blocks(shape) + pass_blocks
        assert self.longest_run <= blocks  # so a sequence that is alone always has room
        self._window = shape.window

    def reset(self) -> None:
        self._released = list(range(self.touched_blocks))
        self._frames: dict[int, int] = {}  # by block
        self._runs: dict[int, range] = {}  # by the identity of a table that is not empty
        self._holders: Counter[int] = Counter()  # by block
        # Blocks with kept frames, oldest first. The unlikely go before any of the likely.
        self._likely: OrderedDict[int, None] = OrderedDict()
        self._unlikely: OrderedDict[int, None] = OrderedDict()

    @property
    def free_blocks(self) -> int:
        return self.total_blocks - len(self._holders)

    def holds(self, block: int) -> bool:
        return block in self._frames

    def for_pass(self, feeds: Sequence[Feed]) -> Cache:
        # Entries outside a run are not read, but must be valid.
        width = max(len(feed.blocks) for feed in feeds)
        tables = np.full((len(feeds), width), self.total_blocks - 1, np.int32)
        for table, feed in zip(tables, feeds, strict=True):
            run, end = self._run(feed.blocks), feed.start + len(feed.tokens) + len(feed.draft.fed)
            assert run.start <= self._first(feed.start)
            assert end <= run.stop * self.block_size
            table[run.start : run.stop] = [self._frames[block] for block in feed.blocks[run.start : run.stop]]
        return self.storage._replace(tables=self._ops.tensor(tables))

    def room(self, blocks: Sequence[int]) -> int:
        return self._room(self._run(blocks), self.free_blocks)

    def room_with(self, prefix: Prefix, spare: int) -> int:
        run = self._shared_run(prefix.length)
        kept = sum(prefix.blocks[index] not in self._holders for index in run)
        return self._room(run, self.free_blocks - kept - spare)

    def reusable(self, prefix: Prefix) -> int:
        blocks, length, _ = prefix
        needed = range(self._first(length), -(-length // self.block_size))
        return next((at * self.block_size for at in needed if blocks[at] not in self._frames), length)

    def begin(self, blocks: Sequence[int], length: int) -> None:
        self._runs[id(blocks)] = run = self._shared_run(length)
        for index in run:
            self._hold(blocks[index])

    def resize(self, blocks: Sequence[int], count: int) -> None:
        """As far as there is room."""
        run = self._run(blocks)
        stop = min(count, run.start + self.longest_run, run.stop + self.free_blocks)
        for index in reversed(range(max(stop, run.start), run.stop)):  # a prefix outlasts what follows it
            self._let_go(blocks[index], self._likely)
        for index in range(run.stop, stop):
            self._hold(blocks[index])
        if count:
            self._runs[id(blocks)] = range(run.start, stop)
        else:
            self._runs.pop(id(blocks), None)

    def advance(self, blocks: Sequence[int], length: int, branches: Branches) -> None:
        # With a margin, since the next turn may spell the last few tokens of an answer otherwise.
        size, run = self.block_size, self._run(blocks)
        start = max(run.start, self._first(length - size))
        for index in range(run.start, start):
            if any(self._first(end - size) <= index < end / size for end in branches.likely):
                self._let_go(blocks[index], self._likely)
            else:
                self._let_go(blocks[index], self._unlikely if index < branches.last / size else None)
        if start > run.start:
            self._runs[id(blocks)] = range(start, run.stop)
            self.resize(blocks, len(blocks))  # before a newcomer takes what the rest of a prompt needs

    def release(self, block: int) -> None:
        if block in self._frames:
            self._unkeep(block)
            heapq.heappush(self._released, self._frames.pop(block))

    def reserve(self, block: int) -> None:
        self.release(block)

    def commit(self, moves: Sequence[Move]) -> None:
        def locate(slot: int) -> int:
            return self._frames[slot // self.block_size] * self.block_size + slot % self.block_size

        super().commit([(locate(source), locate(target)) for source, target in moves])

    def reuse(self, source: int, target: int, count: int) -> None:
        frame = self._frames[source]
        self.release(target)
        self._frames[target] = self._take()  # perhaps the very frame that is copied
        self._likely[target] = None  # until `resize` holds it
        super().reuse(frame, self._frames[target], count)

    def _first(self, length: int) -> int:
        """The first entry of a table that a pass after this many tokens reads."""
        return max(length + 1 - self._window, 0) // KEY_CHUNK * KEY_CHUNK // self.block_size

    def _run(self, blocks: Sequence[int]) -> range:
        return self._runs.get(id(blocks), range(0))

    def _shared_run(self, length: int) -> range:
        return range(self._first(length), length // self.block_size)

    def _room(self, run: range, free: int) -> int:
        return sys.maxsize if len(run) + free >= self.longest_run else (run.stop + free) * self.block_size

    def _hold(self, block: int) -> None:
        if block in self._frames:
            self._unkeep(block)
        else:
            self._frames[block] = self._take()
        self._holders[block] += 1

    def _let_go(self, block: int, kept: OrderedDict[int, None] | None) -> None:
        self._holders[block] -= 1
        if not self._holders[block]:
            del self._holders[block]
            if kept is None:
                self.release(block)
            else:
                kept[block] = None

    def _unkeep(self, block: int) -> None:
        self._likely.pop(block, None)
        self._unlikely.pop(block, None)

    def _take(self) -> int:
        if self._released:
            return heapq.heappop(self._released)
        if self.touched_blocks < self.total_blocks:
            self.touched_blocks += 1
            return self.touched_blocks - 1
        return self._frames.pop((self._unlikely or self._likely).popitem(last=False)[0])
