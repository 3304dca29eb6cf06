"""The paged KV cache: which blocks belong to which sequence."""

import heapq
from collections.abc import Sequence

from predictor.ops.interface import CacheShape, Ops


class KVCache:
    """A sequence's blocks are a plain list, which the methods here grow and shrink."""

    def __init__(self, ops: Ops, shape: CacheShape, blocks: int) -> None:
        self._ops = ops
        self.storage = ops.new_cache(shape, blocks)
        self.block_size = shape.block_size
        self.total_blocks = blocks
        # A block takes memory from its first use, so released ones are reused before any new one.
        self._released: list[int] = []
        self.touched_blocks = 0

    @property
    def free_blocks(self) -> int:
        return self.total_blocks - self.touched_blocks + len(self._released)

    def room(self, blocks: Sequence[int]) -> int:
        """The most tokens that this sequence could hold now."""
        return (len(blocks) + self.free_blocks) * self.block_size

    def resize(self, blocks: list[int], tokens: int) -> None:
        """Reserves or releases blocks so that just `tokens` fit. There must be room."""
        needed = -(-tokens // self.block_size)
        assert needed <= len(blocks) + self.free_blocks
        while len(blocks) > needed:
            heapq.heappush(self._released, blocks.pop())
        while len(blocks) < needed:
            if self._released:
                blocks.append(heapq.heappop(self._released))
            else:
                blocks.append(self.touched_blocks)
                self.touched_blocks += 1

    def keep_path(self, blocks: Sequence[int], start: int, path: Sequence[int]) -> None:
        """Moves accepted nodes, stored at `start + node`, to their positions from `start` on."""

        def locate(slot: int) -> int:
            return blocks[slot // self.block_size] * self.block_size + slot % self.block_size

        moves = [(locate(start + n), locate(start + depth)) for depth, n in enumerate(path) if n != depth]
        if moves:
            self._ops.move_slots(self.storage, moves)
