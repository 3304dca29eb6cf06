"""The paged KV cache: groups of like layers over one budget, and which blocks belong to which sequences."""

import heapq
from bisect import bisect_left
from collections import Counter, OrderedDict
from collections.abc import Hashable, Sequence

from predictor.state.cache_groups import Branches, CacheGroup, HeadGroup, PooledGroup
from predictor.state.prefix_index import Prefix, PrefixIndex
from predictor.state.request import Request
from predictor.state.state_group import StateGroup


class KVCache:
    """A sequence's block table is a plain list, which the methods here grow and shrink."""

    def __init__(
        self, groups: Sequence[CacheGroup], blocks: int | None = None, states: Sequence[StateGroup] = ()
    ) -> None:
        """`blocks` is needed if a group is pooled. The others have that many."""
        self.groups = groups
        self.states = states
        self._target_states = [group for group in states if not group.trails]
        self.pooled = [group for group in groups if isinstance(group, PooledGroup)]
        self.head = next((group for group in groups if isinstance(group, HeadGroup)), None)
        self.block_size = groups[0].block_size
        self.total_blocks = blocks or groups[0].total_blocks
        self.block_bytes = sum(group.block_bytes for group in groups)
        """Of a block that every group stores."""
        self.touched_blocks = 0
        self.reset()

    def reset(self) -> None:
        """Frees every block, whoever holds it."""
        # A block takes memory from its first use, so released ones are reused before any new one.
        self._released = list(range(self.touched_blocks))
        self.prefixes = PrefixIndex(self.block_size, self._gaps if self.pooled or self.head else None)
        """The blocks that are offered to other sequences. They must not be written again."""
        self.tables: dict[Request, list[int]] = {}
        """The block table of each running request, for a drafter that has a group here."""
        self._sharers: Counter[int] = Counter()  # a block's users beyond the first
        self._kept: OrderedDict[int, None] = OrderedDict()  # unused but indexed; the oldest goes first
        for pooled in self.pooled:
            pooled.reset()
        for states in self.states:
            states.reset()

    @property
    def touched_bytes(self) -> int:
        return sum(states.touched_bytes for states in self.states) + sum(
            (group if isinstance(group, PooledGroup) else self).touched_blocks * group.block_bytes
            for group in self.groups
        )

    @property
    def kept_blocks(self) -> int:
        """Free blocks that hold a prefix, until their room is needed."""
        return len(self._kept)

    @property
    def free_blocks(self) -> int:
        return self.total_blocks - self.touched_blocks + len(self._released) + len(self._kept)

    def room(self, blocks: Sequence[int]) -> int:
        """The most tokens that this sequence could hold now."""
        room = (len(blocks) + self.free_blocks) * self.block_size
        for group in self.pooled:
            room = min(room, group.room(blocks))
        return room

    def resize(self, blocks: list[int], tokens: int) -> None:
        """Reserves or releases blocks so that just `tokens` fit. There must be room."""
        needed = -(-tokens // self.block_size)
        assert needed <= len(blocks) + self.free_blocks
        while len(blocks) < needed:
            blocks.append(self._take())
            for group in self.groups:
                group.reserve(blocks[-1])
        for group in self.pooled:
            group.resize(blocks, needed)
        for states in self.states:
            states.resize(blocks, needed)
        while len(blocks) > needed:  # from the end, so that a prefix outlasts what follows it
            self._release(blocks.pop())

    def advance(self, blocks: Sequence[int], length: int, branches: Branches) -> None:
        """The sequence has stored this many tokens, and none of its passes will begin before that."""
        for group in self.pooled:
            group.advance(blocks, length, branches)

    def keep_path(self, blocks: Sequence[int], start: int, path: Sequence[int]) -> int:
        """Moves accepted nodes, stored at `start + node`, to their positions from `start` on.

        Returns how many it kept. The rest, which a recurrent model's log had no room for, must be fed again.
        """
        for states in self._target_states:
            path = path[: bisect_left(path, states.logged(blocks))]
            states.keep_path(blocks, path)

        def locate(slot: int) -> int:
            return blocks[slot // self.block_size] * self.block_size + slot % self.block_size

        moves = [(locate(start + n), locate(start + depth)) for depth, n in enumerate(path) if n != depth]
        for group in self.groups if moves else ():
            group.commit(moves)
        return len(path)

    def forget(self, scope: Hashable) -> None:
        for states in self.states:
            states.frames.forget(scope)
        for block in self.prefixes.blocks_of(scope):
            self.prefixes.forget(block)
            if self._kept.pop(block, True) is None:
                self._free(block)

    def reusable(self, prefix: Prefix) -> Prefix:
        """The longest start of the prefix from which every group can go on."""
        while True:
            lengths = [states.reusable(prefix.text, prefix.length) for states in self._target_states]
            length = min([prefix.length, *lengths, *(group.reusable(prefix) for group in self.pooled)])
            if not all(group.copies_slots for group in self.groups):
                length -= length % self.block_size
            if length == prefix.length:
                return prefix
            prefix = prefix._replace(length=length)

    def room_with(self, prefix: Prefix, spare: int) -> int:
        """The most tokens that a new sequence could hold, if it began with this and left `spare` blocks."""
        if not all(states.frames.free for states in self.states):
            return 0
        in_use = sum(block not in self._kept for block in prefix.blocks[: prefix.length // self.block_size])
        room = (in_use + self.free_blocks - spare) * self.block_size
        return min([room, *(group.room_with(prefix, spare) for group in self.pooled)])

    def reuse(self, blocks: list[int], prefix: Prefix) -> None:
        """Starts an empty sequence with a reusable prefix.

        Full blocks are shared, and the part of one is copied. There must be room for all of it.
        """
        found, length, text = prefix
        for states in self.states:
            states.begin(blocks, text, length)
        whole, rest = divmod(length, self.block_size)
        for block in found[:whole]:
            if self._kept.pop(block, True):
                self._sharers[block] += 1
            blocks.append(block)
        for pooled in self.pooled:
            pooled.begin(blocks, length)
        if rest:
            blocks.append(self._take())  # perhaps the very block that is copied
            for group in self.groups:
                group.reuse(found[whole], blocks[-1], rest)
            self.resize(blocks, length)

    def _gaps(self, block: int) -> int:
        return sum(not group.holds(block) for group in (*self.pooled, self.head) if group)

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
            self._free(block)

    def _free(self, block: int) -> None:
        heapq.heappush(self._released, block)
        for group in self.pooled:
            group.release(block)
