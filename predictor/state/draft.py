"""Guessed tokens: a chain, or a tree of alternatives."""

import operator
from collections.abc import Iterable, Sequence
from functools import cached_property

ROOT = -1


class Draft:
    """Node i guesses `tokens[i]` after node `parents[i]`, or after the committed text if that is -1.

    Without `parents` it is a chain. A parent comes before its children, so any leading part of a draft is a
    draft too: put the best guesses first.
    """

    def __init__(self, tokens: Iterable[int] = (), parents: Iterable[int] | None = None) -> None:
        self.tokens: tuple[int, ...] = tuple(map(operator.index, tokens))
        chain = tuple(range(ROOT, len(self.tokens) - 1))
        self.parents: tuple[int, ...] = chain if parents is None else tuple(map(operator.index, parents))
        self.is_chain = self.parents == chain
        if not self.is_chain and (
            len(self.parents) != len(chain) or any(not ROOT <= p < i for i, p in enumerate(self.parents))
        ):
            raise ValueError("each token of a draft needs a parent: -1, or an earlier node")

    def __len__(self) -> int:
        return len(self.tokens)

    def __repr__(self) -> str:
        return f"Draft({self.tokens}, parents={self.parents})"

    def child(self, node: int, token: int) -> int | None:
        """The node that guesses `token` after `node`, if there is one."""
        return self._children.get((node, token))

    @cached_property
    def _children(self) -> dict[tuple[int, int], int]:
        edges = list(enumerate(zip(self.parents, self.tokens, strict=True)))
        return {edge: node for node, edge in reversed(edges)}

    @cached_property
    def paths(self) -> list[tuple[int, ...]]:
        """For each node, the nodes from the first level down to itself."""
        paths: list[tuple[int, ...]] = []
        for node, parent in enumerate(self.parents):
            paths.append((node,) if parent == ROOT else (*paths[parent], node))
        return paths

    def select(self, nodes: Sequence[int]) -> "Draft":
        """The draft of these nodes alone. They are in order, and include their ancestors."""
        if len(nodes) == len(self):
            return self
        renumbered = {ROOT: ROOT} | {node: index for index, node in enumerate(nodes)}
        return Draft([self.tokens[n] for n in nodes], [renumbered[self.parents[n]] for n in nodes])

    def first(self, count: int) -> "Draft":
        return self.select(range(min(count, len(self))))

    def first_chain(self) -> "Draft":
        """The chain that takes each node's first child."""
        chain = [ROOT]
        for node, parent in enumerate(self.parents):
            if parent == chain[-1]:
                chain.append(node)
        return self.select(chain[1:])


NO_DRAFT = Draft()
