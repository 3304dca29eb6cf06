"""Guessed tokens: a chain, or a tree of alternatives."""

import operator
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, Protocol, TypeVar

from numpy.typing import NDArray

ROOT = -1
UNRATED = 0.6  # the confidence of a guess that comes without one
T = TypeVar("T")
View = tuple[int, int, Sequence[int]]  # a row's position; it sees that many leading slots, and then these
_EXTRAS = ("confidences", "margins", "sources", "distributions")


class Distribution(Protocol):
    """What a draft token was drawn from."""

    def probability(self, token: int) -> float: ...

    def probabilities(self) -> NDArray[Any]:
        """By token id."""


class Draft:
    """Node i guesses `tokens[i]` after node `parents[i]`, or after the committed text if that is -1.

    Without `parents` it is a chain. A parent comes before its children, so any leading part of a draft is a
    draft too: put the best guesses first. The other arguments are optional, and have one item a node.
    `len(draft)` is the number of nodes.
    """

    tokens: tuple[int, ...]
    """Each node's token id."""
    parents: tuple[int, ...]
    """Each node's parent: an earlier node, or -1."""
    is_chain: bool
    """Whether each node follows the one before it."""
    confidences: tuple[float, ...] | None
    """The chance that each node is accepted, if its parent is."""
    margins: tuple[float, ...] | None
    """The drafter's best logit at each node's place, minus its second best."""
    sources: tuple[str, ...] | None
    """Where each guess came from, for traces."""
    distributions: tuple[Distribution, ...] | None
    """What each token was drawn from, if at random: objects with `probability(token)` and `probabilities()`.
    `rejection` and `block` read them."""

    def __init__(
        self,
        tokens: Iterable[int] = (),
        parents: Iterable[int] | None = None,
        *,
        confidences: Iterable[float] | None = None,
        margins: Iterable[float] | None = None,
        sources: Iterable[str] | None = None,
        distributions: Iterable[Distribution] | None = None,
    ) -> None:
        # Not tuple(map(...)): that resizes a tuple, so CPython's free lists would swell by megabytes.
        self.tokens = (*map(operator.index, tokens),)
        chain = tuple(range(ROOT, len(self.tokens) - 1))
        self.parents = chain if parents is None else (*map(operator.index, parents),)
        self.is_chain = self.parents == chain
        if not self.is_chain and (
            len(self.parents) != len(chain)
            or min(self.parents) < ROOT
            or any(map(operator.gt, self.parents, chain))
        ):
            raise ValueError("each token of a draft needs a parent: -1, or an earlier node")
        self.confidences = None if confidences is None else self._per_node(map(float, confidences))
        self.margins = None if margins is None else self._per_node(map(float, margins))
        self.sources = None if sources is None else self._per_node(sources)
        self.distributions = None if distributions is None else self._per_node(distributions)

    def _per_node(self, values: Iterable[T]) -> tuple[T, ...]:
        items = (*values,)
        if len(items) != len(self.tokens):
            raise ValueError(f"a draft of {len(self.tokens)} tokens got a list of {len(items)} beside them")
        return items

    def __len__(self) -> int:
        return len(self.tokens)

    def __repr__(self) -> str:
        return f"Draft({self.tokens}, parents={self.parents})"

    def child(self, node: int, token: int) -> int | None:
        """The node that guesses `token` after `node`, if there is one."""
        for child in range(node + 1, len(self.tokens)):
            if self.tokens[child] == token and self.parents[child] == node:
                return child
        return None

    def children(self, node: int) -> dict[int, int]:
        """The tokens that are guessed after `node`, best first, each with its node."""
        found: dict[int, int] = {}
        for child in range(node + 1, len(self.tokens)):
            if self.parents[child] == node:
                found.setdefault(self.tokens[child], child)
        return found

    @cached_property
    def paths(self) -> list[tuple[int, ...]]:
        """For each node, the nodes from the first level down to itself."""
        paths: list[tuple[int, ...]] = []
        for node, parent in enumerate(self.parents):
            paths.append((node,) if parent == ROOT else (*paths[parent], node))
        return paths

    def chances(self, default_confidence: float) -> list[float]:
        """For each node, the chance that it is emitted: the product of the confidences down to it."""
        chances = [1.0]
        confidences = self.confidences or [default_confidence] * len(self)
        for parent, confidence in zip(self.parents, confidences, strict=True):
            chances.append(chances[parent + 1] * confidence)
        return chances[1:]

    def first(self, count: int) -> "Draft":
        """The draft of the first `count` nodes."""
        if count >= len(self.tokens):
            return self
        cut = Draft(self.tokens[:count], self.parents[:count])
        for name in _EXTRAS:
            setattr(cut, name, (values := getattr(self, name)) and values[:count])
        return cut

    # How the target is fed. A source whose rows are not its nodes overrides these four.

    @property
    def fed(self) -> Sequence[int]:
        """The tokens that take the slots after the committed text.

        :meta private:
        """
        return self.tokens

    def views(self, end: int) -> list[View]:
        """What each of those sees, after `end` committed tokens.

        :meta private:
        """
        views: list[View] = [(end - 1, end, ())]
        for slot, parent in enumerate(self.parents, end):
            position, prefix, further = views[parent + 1]
            # A node that lies at its own position, as in a chain, just extends the prefix.
            views.append(
                (position + 1, prefix + 1, ()) if slot == prefix else (position + 1, prefix, (*further, slot))
            )
        return views[1:]

    def scored_rows(self, end: int, count: int) -> Iterable[int]:
        """The `count` rows of the pass that give logits, if its last is before `end`.

        :meta private:
        """
        return range(end - count, end)

    def filled(self, rows: Sequence[Any]) -> "Draft":
        """What is verified, once the pass has given its rows. Only this very draft stays cached.

        :meta private:
        """
        return self


NO_DRAFT = Draft()


def as_draft(proposal: Draft | Sequence[int]) -> Draft:
    return proposal if isinstance(proposal, Draft) else Draft(proposal)


def first_chain(draft: Draft) -> Draft:
    """The chain that takes each node's first child."""
    chain = [ROOT]
    for node, parent in enumerate(draft.parents):
        if parent == chain[-1]:
            chain.append(node)
    return _select(draft, chain[1:])


def surer_than(draft: Draft, least: float) -> Draft:
    """Without the nodes whose confidence is under `least`, and all below them."""
    if not draft.confidences or min(draft.confidences) >= least:
        return draft
    sure = [confidence >= least for confidence in draft.confidences]
    return _select(draft, [path[-1] for path in draft.paths if all(sure[node] for node in path)])


def _select(draft: Draft, nodes: Sequence[int]) -> Draft:
    """The draft of these nodes alone. They are in order, and include their ancestors."""
    if len(nodes) == len(draft):
        return draft
    renumbered = {ROOT: ROOT} | {node: index for index, node in enumerate(nodes)}
    extras = {name: [values[n] for n in nodes] for name in _EXTRAS if (values := getattr(draft, name))}
    return Draft([draft.tokens[n] for n in nodes], [renumbered[draft.parents[n]] for n in nodes], **extras)
