"""The kinds of group that a KV cache is made of.

A group is like layers of one model. All groups go by the same blocks, so one block table serves a sequence in
all of them, and a block that is shared, kept or evicted is so in each. Most store every block, at its own
number. A pooled group stores only some.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from predictor.ops.interface import Ops
from predictor.ops.operands import Cache, CacheShape
from predictor.state.batch import Feed
from predictor.state.prefix_index import Prefix
from predictor.state.request import Request

Move = tuple[int, int]  # from and to a slot of the whole cache


class Branches(NamedTuple):
    """Where later prompts may part from a sequence's text, as counts of its tokens."""

    likely: Sequence[int] = ()
    last: int = 0  # they may also part anywhere up to here


class CacheGroup:
    """Keys and values that each of the target's passes writes."""

    copies_slots = True  # or else only whole blocks can be reused

    def __init__(self, ops: Ops, shape: CacheShape, blocks: int) -> None:
        self._ops = ops
        self.storage = ops.new_cache(shape, blocks)
        self.block_size = shape.block_size
        self.total_blocks = blocks
        self.block_bytes = ops.block_bytes(shape)

    def for_pass(self, feeds: Sequence[Feed]) -> Cache:
        return self.storage

    def reserve(self, block: int) -> None:
        """A sequence has taken the block, and what it held is void."""

    def commit(self, moves: Sequence[Move]) -> None:
        """The nodes of an accepted path take their positions."""
        self._ops.move_slots(self.storage, moves)

    def reuse(self, source: int, target: int, count: int) -> None:
        """A sequence has taken `target`, which begins with this many tokens of `source`, and may be it."""
        if count:
            moves = [(source * self.block_size + at, target * self.block_size + at) for at in range(count)]
            self._ops.move_slots(self.storage, moves)


class PooledGroup(CacheGroup, ABC):
    """Has a pool of storage of its own, which `total_blocks` counts, and lends it to the cache's blocks.

    So it may limit a sequence's room, and how much of a prefix can be reused.
    """

    def __init__(self, ops: Ops, shape: CacheShape, blocks: int) -> None:
        super().__init__(ops, shape, blocks)
        self.touched_blocks = 0

    @abstractmethod
    def reset(self) -> None:
        """Frees all of the pool, whatever state it was left in. This is also the first call."""

    @property
    @abstractmethod
    def free_blocks(self) -> int:
        """Of the pool, including what is kept."""

    @abstractmethod
    def holds(self, block: int) -> bool:
        """Whether it stores this block of the cache."""

    @abstractmethod
    def room(self, blocks: Sequence[int]) -> int:
        """As `KVCache.room`. For a sequence that is alone, it is no limit."""

    @abstractmethod
    def room_with(self, prefix: Prefix, spare: int) -> int:
        """As `KVCache.room_with`."""

    @abstractmethod
    def reusable(self, prefix: Prefix) -> int:
        """The prefix's length if a sequence can go on from there, or else the next shorter one to try."""

    @abstractmethod
    def begin(self, blocks: Sequence[int], length: int) -> None:
        """A new sequence shares the full blocks of a reusable prefix. `reuse` and `resize` follow."""

    @abstractmethod
    def resize(self, blocks: Sequence[int], count: int) -> None:
        """The table has grown to `count` blocks, or is about to shrink to that."""

    @abstractmethod
    def advance(self, blocks: Sequence[int], length: int, branches: Branches) -> None:
        """As `KVCache.advance`."""

    @abstractmethod
    def release(self, block: int) -> None:
        """No sequence has the block, and none can find it."""


class OpaqueGroup(CacheGroup):
    """In a layout of the model's own. Such a model takes only chains, whose nodes never move."""

    copies_slots = False


class TrailingGroup(CacheGroup):
    """A drafter's, which may rest while the target goes on, and so knows how far each block is filled.

    Keys and values depend only on the text before them, so any sequence that shares a block may fill it.
    """

    def __init__(self, ops: Ops, shape: CacheShape, blocks: int) -> None:
        super().__init__(ops, shape, blocks)
        self._filled: dict[int, int] = {}

    def reserve(self, block: int) -> None:
        self._filled[block] = 0

    def commit(self, moves: Sequence[Move]) -> None:
        """Its nodes are not those that were verified, so it reads the accepted tokens anew."""

    def reuse(self, source: int, target: int, count: int) -> None:
        self._filled[target] = min(self._filled[source], count)
        super().reuse(source, target, self._filled[target])

    def length(self, blocks: Sequence[int]) -> int:
        """How many of a sequence's leading tokens it holds."""
        for index, block in enumerate(blocks):
            if self._filled[block] < self.block_size:
                return index * self.block_size + self._filled[block]
        return len(blocks) * self.block_size

    def note_written(self, blocks: Sequence[int], start: int, end: int) -> None:
        """`start` is no further than `length`."""
        for index in range(start // self.block_size, -(-end // self.block_size)):
            count = min(end - index * self.block_size, self.block_size)
            self._filled[blocks[index]] = max(self._filled[blocks[index]], count)


class HeadGroup(TrailingGroup):
    """A draft head's. It can't fill a block later, since the target's hidden states are then gone."""

    def __init__(self, ops: Ops, shape: CacheShape, blocks: int, shift: int) -> None:
        super().__init__(ops, shape, blocks)
        self.shift = shift
        """How many tokens after its own a slot depends on: 0 or 1."""
        self.settle: Callable[[Request], None] = lambda request: None
        """Has the head store what it still holds of a running request, whose blocks are offered to others."""

    def holds(self, block: int) -> bool:
        return self._filled[block] == self.block_size

    def first_writable(self, blocks: Sequence[int], start: int) -> int:
        """From `start` on, without leaving a gap in a block."""
        index, offset = divmod(start, self.block_size)
        has_gap = offset and (index >= len(blocks) or self._filled[blocks[index]] < offset)
        return (index + 1) * self.block_size if has_gap else start

    def first_unwritten(self, blocks: Sequence[int], start: int, end: int) -> int:
        """Of the writable positions from `start` on. It is `end` or more if all before that are written."""
        at, size = self.first_writable(blocks, start), self.block_size
        while at < end and (filled := self._filled[blocks[at // size]]) > at % size:
            at += filled - at % size
        return at
