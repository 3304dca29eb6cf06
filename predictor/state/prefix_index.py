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
class _Node:
    block: int
    tokens: tuple[int, ...]  # a block's worth, or fewer at the end of a text
    parent: "_Node | None"
    scope: Hashable
    children: dict[tuple[int, ...], "_Node"] = field(default_factory=dict)
    boundaries: set[int] = field(default_factory=set)  # of its texts, as counts of this block's tokens


class PrefixIndex:
    """A trie of blocks for each scope. Texts are compared, not hashed, so a match is never wrong.

    In the scope None, whose users can't be told apart, a match ends only at a boundary of a stored text. So
    a nearly right guess at a message finds no more than a wrong one.
    """

    def __init__(self, block_size: int, gaps: Callable[[int], int] | None = None) -> None:
        """`gaps` counts the groups that no longer store a block, where any may drop one."""
        self._block_size = block_size
        self._gaps = gaps
        self._roots: dict[Hashable, _Node] = {}
        self._nodes: dict[int, _Node] = {}

    def __contains__(self, block: int) -> bool:
        return block in self._nodes

    def add(
        self, scope: Hashable, blocks: Sequence[int], tokens: Sequence[int], boundaries: Sequence[int]
    ) -> None:
        """`blocks` hold `tokens`, and won't be written again. `boundaries` are rising counts of tokens.

        Text that is here already keeps its block, unless the new one is stored by more groups.
        """
        node = self._roots.get(scope) or _Node(-1, (), None, scope)
        for block, start in zip(blocks, range(0, len(tokens), self._block_size), strict=False):
            text = tuple(tokens[start : start + self._block_size])
            if text not in node.children:
                self.forget(block)  # it may still hang under a parent that has gone
                node.children[text] = self._nodes[block] = _Node(block, text, node, scope)
            elif self._gaps and node.children[text].block != block:
                self._offer(node.children[text], block, self._gaps)
            if scope is None and block not in self._nodes:
                # Kept like a new one, though nothing finds it, or the count of kept blocks shows the match.
                self._nodes[block] = _Node(block, text, None, scope)
            if not start:
                self._roots[scope] = node
            node = node.children[text]
            if scope is None:
                within = slice(bisect_right(boundaries, start), bisect_right(boundaries, start + len(text)))
                node.boundaries.update(end - start for end in boundaries[within])

    def _offer(self, node: _Node, block: int, gaps: Callable[[int], int]) -> None:
        """Another block with the node's text. One that it replaces stays kept, though nothing finds it."""
        # Without a scope it wins a tie too, or else the old one's being dropped sooner would show the match.
        if gaps(block) < gaps(node.block) + (node.scope is None):
            self.forget(block)
            self._nodes[node.block] = _Node(node.block, node.tokens, None, node.scope)
            self._nodes[block], node.block = node, block

    def forget(self, block: int) -> None:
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
            gaps = self._gaps
            count, _, block = max(
                ((_usable(node, text), -gaps(node.block) if gaps else 0, node.block) for node in candidates),
                default=(0, 0, -1),
            )
            if count:
                return Prefix([*(node.block for node in path[1 : depth + 1]), block], start + count)
        return Prefix()


def _usable(node: _Node, text: tuple[int, ...]) -> int:
    if node.scope is None:
        return max((end for end in node.boundaries if node.tokens[:end] == text[:end]), default=0)
    differing = (i for i, (a, b) in enumerate(zip(text, node.tokens, strict=False)) if a != b)
    return next(differing, min(len(text), len(node.tokens)))
