"""Fits any drafter's proposal to a grammar: drops what it forbids, and adds the text that it forces."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from predictor.grammar.constraint import Constraint, Place
from predictor.state.draft import ROOT, UNRATED, Draft

SOURCE = "grammar"
LIKELY = 0.8  # the confidence in a forced text's last token, which a longer one may replace
LEAST_CHANCE = 0.05  # of a node, for forced text to be added after it
SURE_MARGIN = 1000.0


class Certain(NamedTuple):
    """The distribution of a token that was not drawn."""

    token: int

    def probability(self, token: int) -> float:
        return float(token == self.token)

    def probabilities(self) -> NDArray[Any]:
        return np.eye(1, self.token + 1, self.token).ravel()


class _Node(NamedTuple):
    chance: float
    token: int
    parent: int
    confidence: float
    guess: int | None  # the proposal's node, if it has this one
    is_forced: bool


def fitted(
    proposal: Draft, constraint: Constraint, limit: int, takes_trees: bool, least_chance: float
) -> Draft:
    """Likeliest first. Whether a drawn token is kept never depends on it, as `rejection` and `block` need."""
    confidences = proposal.confidences or [UNRATED] * len(proposal)
    guesses: dict[int | None, dict[int, int]] = {}
    for node, (token, parent) in enumerate(zip(proposal.tokens, proposal.parents, strict=True)):
        guesses.setdefault(parent, {}).setdefault(token, node)
    nodes: list[_Node] = []
    # Depth first, which is the matcher's shortest way. Each has the sure tokens that are known to follow it.
    stack: list[tuple[Place, int, int | None, list[int]]] = [(constraint.place, ROOT, ROOT, [])]
    while stack:
        place, index, guess, sure = stack.pop()
        chance, guessed = 1.0 if index == ROOT else nodes[index].chance, guesses.get(guess, {})
        is_weak = chance < max(least_chance, LEAST_CHANCE)
        if place.depth - constraint.place.depth >= limit or (is_weak and not guessed):
            continue
        forced, is_sure = (sure, True) if sure else constraint.forced(place)
        offers: dict[int, float] = {}
        if forced and (is_sure or not (proposal.distributions and guessed)):
            offers[forced[0]] = 1.0 if is_sure else LIKELY
        else:
            forced = []
        if not is_sure:
            legal = [token for token in guessed if token not in offers and constraint.after(place, token)]
            lost = sum(confidences[node] for token, node in guessed.items() if token not in legal)
            scale = (1 - LIKELY if forced else 1) / max(1 - lost, 0.5)
            offers |= {token: min(confidences[guessed[token]] * scale, 1.0) for token in legal}
        for token, confidence in list(offers.items())[: None if takes_trees else 1]:
            if after := constraint.child(place, token) if is_sure else constraint.after(place, token):
                is_forced = forced[:1] == [token]
                nodes.append(
                    _Node(chance * confidence, token, index, confidence, guessed.get(token), is_forced)
                )
                stack.append((after, len(nodes) - 1, guessed.get(token), forced[1:] if is_sure else []))
    return _as_draft(nodes, proposal, limit)


def _as_draft(nodes: list[_Node], proposal: Draft, limit: int) -> Draft:
    order = sorted(range(len(nodes)), key=lambda index: -nodes[index].chance)[:limit]
    renumbered = {ROOT: ROOT} | {old: new for new, old in enumerate(order)}
    kept = [nodes[index] for index in order]

    def inherited(values: Any, node: _Node, forced: Any) -> Any:
        return forced if node.is_forced else values[node.guess]

    sources = proposal.sources or ["draft"] * len(proposal)
    has_margins = proposal.margins or not proposal
    return Draft(
        [node.token for node in kept],
        [renumbered[node.parent] for node in kept],
        confidences=[node.confidence for node in kept],
        margins=[inherited(proposal.margins, node, SURE_MARGIN) for node in kept] if has_margins else None,
        sources=[inherited(sources, node, SOURCE) for node in kept],
        distributions=[inherited(proposal.distributions, node, Certain(node.token)) for node in kept]
        if proposal.distributions
        else None,
    )
