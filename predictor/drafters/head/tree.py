"""The tree that a draft head grows by itself."""

from collections.abc import Sequence
from typing import NamedTuple

from predictor.drafters.base import Order
from predictor.drafters.head.guesses import Guess
from predictor.drafters.head.passes import MOST_BRANCHES, Path, Place
from predictor.state.draft import NO_DRAFT, ROOT, Draft

LIKELY_CONFIDENCE = 0.5  # hoped of a node's best child, in deciding whether to look for it


class Node(NamedTuple):
    chance: float
    path: Path
    parent: int
    confidence: float
    guess: Guess  # that it is one of


class Growth:
    """One request's draft, as it gains a position at a time."""

    def __init__(self, order: Order, limit: int, trust: float, least_confidence: float) -> None:
        self.order, self._limit, self._trust, self._least_confidence = order, limit, trust, least_confidence
        self.nodes: list[Node] = []
        self.tips = [ROOT]  # the nodes to continue

    @property
    def places(self) -> list[Place]:
        return [(self.order.request, () if tip == ROOT else self.nodes[tip].path) for tip in self.tips]

    def gain(self, hit_rate: float) -> float:
        """The tokens expected of continuing the tips, less what verifying them costs."""
        least = self.order.terms.least_chance
        return sum(max(self.nodes[tip].chance * hit_rate - least, 1e-9) for tip in self.tips)

    def extend(self, guesses: Sequence[Guess | None]) -> None:
        """Adds the head's choices after each of the tips."""
        order, nodes, first, least = self.order, self.nodes, len(self.nodes), self.order.terms.least_chance
        for parent, (_, path), guess in zip(self.tips, self.places, guesses, strict=True):
            if guess is None or (parent != ROOT and guess.margin < order.terms.least_margin):
                continue
            for token, probability in guess.choices if order.takes_trees else guess.choices[:1]:
                confidence = min(probability * self._trust, 0.98)
                chance = confidence * (1 if parent == ROOT else nodes[parent].chance)
                if chance < least or confidence < self._least_confidence:
                    break
                nodes.append(Node(chance, (*path, token), parent, confidence, guess))
        # A node in the last place of the draft leaves no room for a child.
        likely = (n for n in self._best()[: self._limit - 1] if n >= first)
        self.tips = [n for n in likely if nodes[n].chance * LIKELY_CONFIDENCE >= least][:MOST_BRANCHES]

    def draft(self, source: str, is_random: bool) -> Draft:
        """A chain that `is_random` says what its tokens were drawn from."""
        best = self._best()[: self._limit]
        if not best:
            return NO_DRAFT
        renumbered = {ROOT: ROOT} | {node: index for index, node in enumerate(best)}
        _, paths, parents, confidences, guesses = zip(*(self.nodes[node] for node in best), strict=True)
        return Draft(
            [path[-1] for path in paths],
            [renumbered[parent] for parent in parents],
            confidences=confidences,
            margins=[guess.margin for guess in guesses],
            sources=[source] * len(best),
            distributions=[guess.drawn_from for guess in guesses] if is_random else None,
        )

    def _best(self) -> list[int]:
        """The likeliest first. The sort is stable, so a parent comes before its children."""
        return sorted(range(len(self.nodes)), key=lambda node: -self.nodes[node].chance)
