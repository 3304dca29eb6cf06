"""The paged KV cache: groups of like layers over one budget, and which blocks belong to which sequences."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Hashable, Sequence

from predictor.state.cache_groups import CacheGroup
from predictor.state.prefix_index import Prefix, PrefixIndex
from predictor.state.request import Request


class KVCache:
    """A sequence's block table is a plain list, which the methods here grow and shrink."""

    def __init__(self, groups: Sequence[CacheGroup]) -> None:
        self.groups = groups
        self.block_size = groups[0].block_size
        self.total_blocks = groups[0].total_blocks
        self.block_bytes = sum(group.block_bytes for group in groups)
        self.touched_blocks = 0
        self.reset()

    def reset(self) -> None:
        """Frees every block, whoever holds it."""
        # A block takes memory from its first use, so released ones are reused before any new one.
        self._released = list(range(self.touched_blocks))
        self.prefixes = PrefixIndex(self.block_size)
        """The blocks that are offered to other sequences. They must not be written again."""
        self.tables: dict[Request, list[int]] = {}
        """The block table of each running request, for a drafter that has a group here."""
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
            for group in self.groups:
                group.reserve(blocks[-1])

    def keep_path(self, blocks: Sequence[int], start: int, path: Sequence[int]) -> None:
        """Moves accepted nodes, stored at `start + node`, to their positions from `start` on."""

        def locate(slot: int) -> int:
            return blocks[slot // self.block_size] * self.block_size + slot % self.block_size

        moves = [(locate(start + n), locate(start + depth)) for depth, n in enumerate(path) if n != depth]
        for group in self.groups if moves else ():
            group.commit(moves)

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
        if not (rest and all(group.copies_slots for group in self.groups)):
            return length - rest
        blocks.append(self._take())  # perhaps the very block that is copied
        for group in self.groups:
            group.reuse(found[whole], blocks[-1], rest)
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
