"""The kinds of group that a KV cache is made of.

A group is like layers of one model. All groups go by the same blocks, so one block table serves a sequence in
all of them, and a block that is shared, kept or evicted is so in each.
"""

from collections.abc import Sequence

from predictor.ops.interface import Ops
from predictor.ops.operands import CacheShape

Move = tuple[int, int]  # from and to a slot of the whole cache


class CacheGroup:
    """Keys and values that each of the target's passes writes."""

    copies_slots = True  # or else only whole blocks can be reused

    def __init__(self, ops: Ops, shape: CacheShape, blocks: int) -> None:
        self._ops = ops
        self.storage = ops.new_cache(shape, blocks)
        self.block_size = shape.block_size
        self.total_blocks = blocks
        self.block_bytes = ops.block_bytes(shape)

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
