"""Which text each kept block of the KV cache holds."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

SIBLINGS_SEARCHED = 64  # the newest, for a block that holds just the start of what is wanted


@dataclass(eq=False)
class _Node:
    block: int
    tokens: tuple[int, ...]  # a block's worth, or fewer at the end of a text
    parent: "_Node | None"
    children: dict[tuple[int, ...], "_Node"] = field(default_factory=dict)


class PrefixIndex:
    """A trie of blocks. Texts are compared, not hashed, so a match is never wrong."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._root = _Node(-1, (), None)
        self._nodes: dict[int, _Node] = {}

    def __contains__(self, block: int) -> bool:
        return block in self._nodes

    def add(self, blocks: Sequence[int], tokens: Sequence[int]) -> None:
        """`blocks` hold `tokens`, and won't be written again. Text that is here already keeps its block."""
        node = self._root
        for block, start in zip(blocks, range(0, len(tokens), self._block_size), strict=False):
            text = tuple(tokens[start : start + self._block_size])
            if text not in node.children:
                self.forget(block)  # it may still hang under a parent that has gone
                node.children[text] = self._nodes[block] = _Node(block, text, node)
            node = node.children[text]

    def forget(self, block: int) -> None:
        if (node := self._nodes.pop(block, None)) and node.parent:
            del node.parent.children[node.tokens]
            node.parent = None

    def find(self, tokens: Sequence[int]) -> tuple[list[int], int]:
        """The blocks that hold the longest known start of `tokens`, and its length.

        The last of them may go on with other text.
        """
        node, size = self._root, self._block_size
        blocks: list[int] = []
        while True:
            text = tuple(tokens[len(blocks) * size : (len(blocks) + 1) * size])
            if len(text) < size or text not in node.children:
                break
            node = node.children[text]
            blocks.append(node.block)
        newest = itertools.islice(reversed(node.children.values()), SIBLINGS_SEARCHED)
        shared, block = max(((_shared(text, n.tokens), n.block) for n in newest), default=(0, -1))
        return blocks + [block] * (shared > 0), len(blocks) * size + shared


def _shared(first: Sequence[int], second: Sequence[int]) -> int:
    differing = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
