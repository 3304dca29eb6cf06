"""The paged KV cache: which blocks belong to which sequences."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Hashable, Sequence

from predictor.ops.interface import CacheShape, Ops
from predictor.state.prefix_index import Prefix, PrefixIndex


class KVCache:
    """A sequence's blocks are a plain list, which the methods here grow and shrink."""

    def __init__(self, ops: Ops, shape: CacheShape, blocks: int, moves_slots: bool = True) -> None:
        """Without `moves_slots` the layout is the model's own, so only whole blocks can be reused."""
        self._ops = ops
        self._moves_slots = moves_slots
        self.storage = ops.new_cache(shape, blocks)
        self.block_size = shape.block_size
        self.total_blocks = blocks
        self.touched_blocks = 0
        self.reset()

    def reset(self) -> None:
        """Frees every block, whoever holds it."""
        # A block takes memory from its first use, so released ones are reused before any new one.
        self._released = list(range(self.touched_blocks))
        self.prefixes = PrefixIndex(self.block_size)
        """The blocks that are offered to other sequences. They must not be written again."""
        self._sharers: Counter[int] = Counter()  # a block's users beyond the first
        self._kept: OrderedDict[int, None] = OrderedDict()  # unused but indexed; the oldest goes first

    @property
    def kept_blocks(self) -> int:
        """Free blocks that hold a prefix, until their room is needed."""
        return len(self._kept)

    @property
    def free_blocks(self) -> int:
        return self.total_blocks - self.touched_blocks + len(self._released) + len(self._kept)

    def room(self, blocks: Sequence[int]) -> int:
        """The most tokens that this sequence could hold now."""
        return (len(blocks) + self.free_blocks) * self.block_size

    def resize(self, blocks: list[int], tokens: int) -> None:
        """Reserves or releases blocks so that just `tokens` fit. There must be room."""
        needed = -(-tokens // self.block_size)
        assert needed <= len(blocks) + self.free_blocks
        while len(blocks) > needed:  # from the end, so that a prefix outlasts what follows it
            self._release(blocks.pop())
        while len(blocks) < needed:
            blocks.append(self._take())

    def keep_path(self, blocks: Sequence[int], start: int, path: Sequence[int]) -> None:
        """Moves accepted nodes, stored at `start + node`, to their positions from `start` on."""

        def locate(slot: int) -> int:
            return blocks[slot // self.block_size] * self.block_size + slot % self.block_size

        moves = [(locate(start + n), locate(start + depth)) for depth, n in enumerate(path) if n != depth]
        if moves:
            self._ops.move_slots(self.storage, moves)

    def forget(self, scope: Hashable) -> None:
        for block in self.prefixes.blocks_of(scope):
            self.prefixes.forget(block)
            if self._kept.pop(block, True) is None:
                heapq.heappush(self._released, block)

    def room_with(self, prefix: Prefix) -> int:
        """The most tokens that a new sequence could hold, if it began with this."""
        shared = prefix.blocks[: prefix.length // self.block_size]
        return self.room([block for block in shared if block not in self._kept])

    def reuse(self, blocks: list[int], prefix: Prefix) -> int:
        """Starts an empty sequence with the prefix, and returns how many tokens that gave it.

        Full blocks are shared, and the part of one is copied. There must be room for all of it.
        """
        found, length = prefix
        whole, rest = divmod(length, self.block_size)
        for block in found[:whole]:
            if self._kept.pop(block, True):
                self._sharers[block] += 1
            blocks.append(block)
        if not (rest and self._moves_slots):
            return length - rest
        blocks.append(self._take())  # perhaps the very block that is copied
        source, target = found[whole] * self.block_size, blocks[-1] * self.block_size
        self._ops.move_slots(self.storage, [(source + slot, target + slot) for slot in range(rest)])
        return length

    def _take(self) -> int:
        if self._released:
            return heapq.heappop(self._released)
        if self.touched_blocks < self.total_blocks:
            self.touched_blocks += 1
            return self.touched_blocks - 1
        block, _ = self._kept.popitem(last=False)
        self.prefixes.forget(block)
        return block

    def _release(self, block: int) -> None:
        if self._sharers[block]:
            self._sharers[block] -= 1
        elif block in self.prefixes:
            self._kept[block] = None
        else:
            heapq.heappush(self._released, block)
