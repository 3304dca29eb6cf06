"""Drafts a chain with a smaller model, one batched pass for each token."""

from collections.abc import Sequence

from predictor.arguments import PredictorArgument
from predictor.drafters._entry import DrafterEntry, Setup
from predictor.drafters.base import BatchDrafter, Order
from predictor.drafters.head.file import is_head
from predictor.drafters.model.advisor import ModelAdvisor, sureness
from predictor.drafters.model.loading import load_draft_model
from predictor.errors import PredictorError
from predictor.runtime.row import Row
from predictor.state.draft import NO_DRAFT, Draft
from predictor.state.request import Request


class Chain:
    """One request's draft as it grows."""

    def __init__(self, order: Order, limit: int) -> None:
        self.order = order
        self.limit = limit
        self.tokens: list[int] = []
        self.confidences: list[float] = []
        self.margins: list[float] = []
        self.rows: list[Row] = []
        self.chance = 1.0

    def offer(self, token: int, confidence: float, row: Row) -> bool:
        """Adds the token unless the order's terms rule it out. True if the chain may go on.

        Whether it is added does not depend on which token it is, as `rejection` requires.
        """
        terms, logprobs = self.order.terms, [row.raw_logprob(top) for top in row.raw_top_tokens[:2]]
        margin = logprobs[0] - logprobs[-1]
        if confidence < self.order.request.settings.speculate_min_confidence:
            return False
        if self.tokens and margin < terms.least_margin:
            return False
        self.tokens.append(token)
        self.confidences.append(confidence)
        self.margins.append(margin)
        self.rows.append(row)
        self.chance *= confidence
        return len(self.tokens) < self.limit


class DraftModel(BatchDrafter):
    def __init__(self, advisor: ModelAdvisor, usual_limit: int) -> None:
        self._advisor = advisor
        self._usual_limit = usual_limit

    def start(self, request: Request, is_isolated: bool) -> None:
        self._advisor.start(request, is_isolated)

    def release(self, request: Request) -> None:
        self._advisor.release(request)

    def propose_batch(self, orders: Sequence[Order]) -> list[Draft]:
        advisor = self._advisor
        chains = {order.request: Chain(order, self._limit(order)) for order in orders}
        chosen = advisor.choose(orders, [self._gain(chain) for chain in chains.values()])
        if not chosen:
            return [NO_DRAFT] * len(orders)
        growing = [chains[order.request] for order in chosen]
        all_rows = advisor.catch_up([order.request for order in chosen])
        while growing:
            growing = [
                chain for chain, rows in zip(growing, all_rows, strict=True) if self._grow(chain, rows[-1])
            ]
            growing = advisor.worth_a_pass(growing, [(chain.order, self._gain(chain)) for chain in growing])
            if growing:
                all_rows = advisor.extend(
                    [(chain.order.request, Draft(chain.tokens), 1) for chain in growing]
                )
        return [
            Draft(
                chain.tokens,
                confidences=chain.confidences,
                margins=chain.margins,
                sources=["draft_model"] * len(chain.tokens),
                distributions=chain.rows if advisor.draws_at_random and not request.settings.greedy else None,
            )
            for request, chain in chains.items()
        ]

    def _limit(self, order: Order) -> int:
        wanted = order.request.settings.speculate_max_draft_token_num or self._usual_limit
        return min(order.limit, wanted, self._advisor.room(order.request) + 1)

    def _gain(self, chain: Chain) -> float:
        """The tokens expected from one more guess, less what verifying it costs."""
        hit_rate = self._advisor.seats[chain.order.request].record.hit_rate
        return max(0.0, chain.chance * hit_rate - chain.order.terms.least_chance)

    def _grow(self, chain: Chain, row: Row) -> bool:
        request = chain.order.request
        confidence = self._advisor.seats[request].record.confidence(sureness(row))
        return chain.offer(self._advisor.guess(request, row), confidence, row)


def _create(setup: Setup) -> DraftModel:
    return DraftModel(load_draft_model(setup, setup.verifier_takes_random_drafts), setup.usual_limit(16))


def _refuse_misfits(arguments: PredictorArgument) -> None:
    if arguments.draft_model_name_or_path is None:
        raise PredictorError("speculate_method draft_model needs a model; give draft_model_name_or_path")
    if is_head(arguments.draft_model_name_or_path):
        raise PredictorError("draft_model_name_or_path is a head; use speculate_method draft_head or auto")


ENTRY = DrafterEntry(_create, policy="cost", refuse_misfits=_refuse_misfits, takes_draft_model=True)
