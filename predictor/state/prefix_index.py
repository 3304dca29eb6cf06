"""Which text each kept block of the KV cache holds, and who may find it."""

import itertools
from bisect import bisect_right
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

SIBLINGS_SEARCHED = 64  # the newest, for a block that holds just the start of what is wanted


class Text(NamedTuple):
    """A sequence's, for the groups whose memory goes by text and not by block."""

    scope: Hashable = ""
    tokens: Sequence[int] = ()
    stops: Sequence[int] = ()  # counts of tokens after which a later sequence is likely to go its own way
    boundaries: Sequence[int] = ()  # as in `PrefixIndex.add`; the last is no less than any stop


class Prefix(NamedTuple):
    """Blocks that begin with this many tokens of a text. The last may go on with others."""

    blocks: Sequence[int] = ()
    length: int = 0
    text: Text = Text()


@dataclass(eq=False)
class _Stay:
    """A block's time in the index. One that is forgotten and added again has a new stay."""

    block: int


@dataclass(eq=False)
class _Node:
    block: int
    tokens: tuple[int, ...]  # a block's worth, or fewer at the end of a text
    parent: "_Node | None"
    scope: Hashable
    children: dict[tuple[int, ...], "_Node"] = field(default_factory=dict)
    # Without a scope: its texts' boundaries, as counts of this block's tokens, each with its text's blocks.
    boundaries: dict[int, list[_Stay]] = field(default_factory=dict)


class PrefixIndex:
    """A trie of blocks for each scope. Texts are compared, not hashed, so a match is never wrong.

    In the scope None, whose users can't be told apart, a match ends only at a boundary of a stored text. So
    a nearly right guess at a message finds no more than a wrong one. It also gives that text's own blocks:
    a stranger's may be stored by other groups, which would show that the two texts begin alike.
    """

    def __init__(self, block_size: int, gaps: Callable[[int], int] | None = None) -> None:
        """`gaps` counts the groups that no longer store a block, where any may drop one."""
        self._block_size = block_size
        self._gaps = gaps or (lambda block: 0)
        self._roots: dict[Hashable, _Node] = {}
        self._nodes: dict[int, _Node] = {}
        self._stays: dict[int, _Stay] = {}  # of the blocks without a scope

    def __contains__(self, block: int) -> bool:
        return block in self._nodes

    def add(
        self, scope: Hashable, blocks: Sequence[int], tokens: Sequence[int], boundaries: Sequence[int]
    ) -> None:
        """`blocks` hold `tokens`, and won't be written again. `boundaries` are rising counts of tokens.

        Text that is here already keeps its block, unless the new one is stored by more groups. Without a
        scope the new one always takes over, or else the old one's being dropped sooner would show the match.
        """
        node, stays = self._roots.get(scope) or _Node(-1, (), None, scope), list[_Stay]()
        for block, start in zip(blocks, range(0, len(tokens), self._block_size), strict=False):
            text = tuple(tokens[start : start + self._block_size])
            if (known := node.children.get(text)) is None:
                self._unlink(block)  # it may still hang under a parent that has gone
                node.children[text] = self._nodes[block] = _Node(block, text, node, scope)
            elif known.block != block and (scope is None or self._gaps(block) < self._gaps(known.block)):
                self._unlink(block)
                self._nodes[known.block] = _Node(known.block, text, None, scope)  # it stays kept
                self._nodes[block], known.block = known, block
            if not start:
                self._roots[scope] = node
            node = node.children[text]
            if scope is None:
                stays.append(self._stays.setdefault(block, _Stay(block)))
                within = slice(bisect_right(boundaries, start), bisect_right(boundaries, start + len(text)))
                node.boundaries.update((end - start, stays) for end in boundaries[within])

    def forget(self, block: int) -> None:
        self._stays.pop(block, None)
        self._unlink(block)

    def _unlink(self, block: int) -> None:
        if (node := self._nodes.pop(block, None)) and (parent := node.parent):
            del parent.children[node.tokens]
            node.parent = None
            if not parent.children and self._roots.get(node.scope) is parent:
                del self._roots[node.scope]

    def blocks_of(self, scope: Hashable) -> list[int]:
        if scope not in self._roots:
            return []
        return [block for block, node in self._nodes.items() if node.scope == scope]

    def find(self, scope: Hashable, tokens: Sequence[int]) -> Prefix:
        """The longest start of `tokens` that the scope may reuse."""
        if scope not in self._roots:
            return Prefix()
        path, size = [self._roots[scope]], self._block_size
        while len(text := tuple(tokens[(len(path) - 1) * size : len(path) * size])) == size:
            if text not in path[-1].children:
                break
            path.append(path[-1].children[text])
        # The last boundary may lie some blocks back, and in a sibling of the block that matched.
        for depth in reversed(range(len(path))):
            start = depth * size
            newest = itertools.islice(reversed(path[depth].children.values()), SIBLINGS_SEARCHED)
            candidates = [*path[depth + 1 : depth + 2], *newest]
            text = tuple(tokens[start : start + size])
            if scope is None:
                count, blocks = self._to_boundary(candidates, text, depth)
            else:
                matches = ((_common(node, text), -self._gaps(node.block), node.block) for node in candidates)
                count, _, block = max(matches, default=(0, 0, -1))
                blocks = [*(node.block for node in path[1 : depth + 1]), block]
            if count:
                return Prefix(blocks, start + count)
        return Prefix()

    def _to_boundary(self, nodes: list[_Node], text: tuple[int, ...], depth: int) -> tuple[int, list[int]]:
        """The last of the nodes' boundaries that `text` reaches, of those whose blocks are all still kept."""
        ends = [
            (end, stays)
            for node in nodes
            for end, stays in node.boundaries.items()
            if node.tokens[:end] == text[:end]
        ]
        for end, stays in sorted(ends, key=lambda one: (-one[0], self._gaps(one[1][depth].block))):
            if all(self._stays.get(stay.block) is stay for stay in stays[depth::-1]):
                return end, [stay.block for stay in stays[: depth + 1]]
        return 0, []


def _common(node: _Node, text: tuple[int, ...]) -> int:
    differing = (i for i, (a, b) in enumerate(zip(text, node.tokens, strict=False)) if a != b)
    return next(differing, min(len(text), len(node.tokens)))
