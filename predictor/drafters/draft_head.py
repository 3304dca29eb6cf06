"""Drafts a block from the target's hidden states, with one pass of a trained head."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from predictor.arguments import PredictorArgument
from predictor.drafters._entry import DrafterEntry, Setup
from predictor.drafters.base import BatchDrafter, Order, Step
from predictor.drafters.head.advisor import HeadAdvisor, load_head, refuse_quantized_head
from predictor.errors import PredictorError
from predictor.runtime.row import RAW_LOGPROB, TOKEN
from predictor.state.draft import NO_DRAFT, ROOT, Draft
from predictor.state.request import Request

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


class DraftHead(BatchDrafter):
    def __init__(self, head: HeadAdvisor, usual_limit: int) -> None:
        self._head = head
        self._usual_limit = usual_limit

    def start(self, request: Request, is_isolated: bool) -> None:
        self._head.start(request, is_isolated)

    def observe(self, request: Request, step: Step) -> None:
        self._head.observe(request, step)

    def release(self, request: Request) -> None:
        self._head.release(request)

    def propose_batch(self, orders: Sequence[Order]) -> list[Draft]:
        head = self._head
        growths = {order.request: self._growth(order) for order in head.choose(orders, [1.0] * len(orders))}
        if growths:
            with head.drafting(list(growths)) as guesses:
                growing = list(growths.values())
                for position in range(1, head.block + 1):
                    rows = iter(guesses[:, 1:].tolist())
                    for growth in growing:
                        growth.extend([next(rows) for _ in growth.tips])
                    growing = [growth for growth in growing if growth.tips]
                    if not growing or position == head.block:
                        break
                    guesses = head.guesses(
                        [
                            (one.order.request, position, one.nodes[n].token)
                            for one in growing
                            for n in one.tips
                        ]
                    )
        return [growths[order.request].draft() if order.request in growths else NO_DRAFT for order in orders]

    def _growth(self, order: Order) -> Growth:
        wanted = order.request.settings.speculate_max_draft_token_num or self._usual_limit
        return Growth(order, min(order.limit, wanted), self._head.seats[order.request].record.trust)


def _create(setup: Setup) -> DraftHead:
    head = load_head(str(setup.arguments.draft_model_name_or_path), setup.runner)
    return DraftHead(head, setup.usual_limit(32, uncut=head.block))


def _refuse_misfits(arguments: PredictorArgument) -> None:
    if arguments.draft_model_name_or_path is None:
        raise PredictorError("speculate_method draft_head needs a head; give draft_model_name_or_path")
    refuse_quantized_head(arguments)


ENTRY = DrafterEntry(_create, policy="cost", refuse_misfits=_refuse_misfits, takes_draft_model=True)
