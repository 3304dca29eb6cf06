"""The tree that a draft head grows by itself."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from predictor.drafters.base import Order
from predictor.runtime.row import RAW_LOGPROB, TOKEN
from predictor.state.draft import NO_DRAFT, ROOT, Draft

MOST_BRANCHES = 4  # nodes of one position that are continued
LIKELY_CONFIDENCE = 0.5  # hoped of a node's best child, in deciding whether to look for it


class Node(NamedTuple):
    chance: float
    token: int
    parent: int
    confidence: float
    margin: float


class Growth:
    """One request's draft, as it gains a position at a time."""

    def __init__(self, order: Order, limit: int, trust: float) -> None:
        self.order, self._limit, self._trust = order, limit, trust
        self.nodes: list[Node] = []
        self.tips = [ROOT]  # the nodes to continue

    def extend(self, rows: Sequence[list[list[float]]]) -> None:
        """Adds the head's top guesses after each of the tips."""
        order, nodes, first = self.order, self.nodes, len(self.nodes)
        least, least_confidence = order.terms.least_chance, order.request.settings.speculate_min_confidence
        for parent, row in zip(self.tips, rows, strict=True):
            margin = row[0][RAW_LOGPROB] - row[1][RAW_LOGPROB]
            if parent != ROOT and margin < order.terms.least_margin:
                continue
            for entry in row if order.takes_trees else row[:1]:
                confidence = min(math.exp(entry[RAW_LOGPROB]) * self._trust, 0.98)
                chance = confidence * (1 if parent == ROOT else nodes[parent].chance)
                if entry[TOKEN] < 0 or chance < least or confidence < least_confidence:
                    break
                nodes.append(Node(chance, int(entry[TOKEN]), parent, confidence, margin))
        # A node in the last place of the draft leaves no room for a child.
        likely = (n for n in self._best()[: self._limit - 1] if n >= first)
        self.tips = [n for n in likely if nodes[n].chance * LIKELY_CONFIDENCE >= least][:MOST_BRANCHES]

    def draft(self) -> Draft:
        best = self._best()[: self._limit]
        if not best:
            return NO_DRAFT
        renumbered = {ROOT: ROOT} | {node: index for index, node in enumerate(best)}
        _, tokens, parents, confidences, margins = zip(*(self.nodes[node] for node in best), strict=True)
        return Draft(
            tokens,
            [renumbered[parent] for parent in parents],
            confidences=confidences,
            margins=margins,
            sources=["draft_head"] * len(best),
        )

    def _best(self) -> list[int]:
        """The likeliest first. The sort is stable, so a parent comes before its children."""
        return sorted(range(len(self.nodes)), key=lambda node: -self.nodes[node].chance)
