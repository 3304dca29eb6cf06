"""Drafts with a smaller model, one batched pass for each token."""

from collections.abc import Sequence

from predictor.arguments import PredictorArgument
from predictor.drafters._entry import DrafterEntry, Setup
from predictor.drafters._source import BatchSource, Chunk, MergedTree
from predictor.drafters.base import Order
from predictor.drafters.head.file import is_head
from predictor.drafters.model.growth import NODES_PER_PASS, Chain, FedNodes
from predictor.drafters.model.record import sureness
from predictor.drafters.model.runner import DraftRunner
from predictor.errors import PredictorError
from predictor.runtime.row import Row
from predictor.state.draft import NO_DRAFT, Draft
from predictor.state.request import Request

IS_A_HEAD = "draft_model_name_or_path is a head; use speculate_method draft_head or auto"
MOST_NODES = 256  # that one request may store in a step


class DraftModel(BatchSource):
    name = "draft_model"

    def __init__(self, setup: Setup, is_alone: bool = True) -> None:
        """Alone it drafts chains, and samples them if the verifier corrects for that."""
        assert setup.draft_runner is not None
        vocabulary, is_random = (
            setup.runner.model.config.vocab_size,
            is_alone and setup.verifier_takes_random_drafts,
        )
        self.model = DraftRunner(setup.draft_runner, vocabulary, setup.end_tokens, is_random)
        self._is_alone = is_alone
        self._usual_limit = setup.usual_limit(16)

    def read(self, chunks: Sequence[Chunk]) -> None:
        self.model.read(chunks)

    def start(self, request: Request, is_isolated: bool) -> None:
        self.model.start(request, is_isolated)

    def release(self, request: Request) -> None:
        del self.model.states[request]

    def lookahead(self, request: Request) -> int:
        return min(self._longest(request) - 1, MOST_NODES) if self._is_alone else MOST_NODES

    def propose_batch(self, orders: Sequence[Order]) -> list[Draft]:
        model = self.model
        chains = {
            order.request: Chain(order, min(order.limit, self._longest(order.request))) for order in orders
        }
        growing = [
            chains[order.request] for order in model.choose([self._offer(one) for one in chains.values()])
        ]
        if not growing:
            return [NO_DRAFT] * len(orders)
        for chain in growing:  # its last token is not fed
            chain.limit = model.reserve(chain.order.request, min(chain.limit - 1, MOST_NODES)) + 1
        all_rows = model.catch_up([chain.order.request for chain in growing])
        while growing:
            growing = [
                chain for chain, rows in zip(growing, all_rows, strict=True) if self._grow(chain, rows[-1])
            ]
            if growing := model.payoff.worth_a_pass(growing, [self._offer(chain) for chain in growing]):
                all_rows = model.extend([(chain.order.request, Draft(chain.tokens), 1) for chain in growing])
        return [
            Draft(
                chain.tokens,
                confidences=chain.confidences,
                margins=chain.margins,
                sources=[self.name] * len(chain.tokens),
                distributions=chain.rows if model.draws_at_random and not request.settings.greedy else None,
            )
            for request, chain in chains.items()
        ]

    def add_guesses(self, trees: Sequence[MergedTree]) -> None:
        """At the likeliest doubtful places, regrowing the trees after each pass, for as long as that pays."""
        model, offers = self.model, []
        fed = {tree.order.request: FedNodes(tree, model.vocabulary) for tree in trees}
        for one in fed.values():
            # Nodes are planned only to price the pass: a model that finds one token tends to find more.
            further = one.plan(NODES_PER_PASS) if one.tree.draft else 0
            offers.append((one.tree.order, self._hit_rate(one.tree.order) * (one.tree.doubts[0] + further)))
        active = [fed[order.request] for order in model.choose(offers)]
        all_rows = model.catch_up([one.tree.order.request for one in active]) if active else []
        while active:
            offers = []
            for one, rows in zip(active, all_rows, strict=True):
                order = one.tree.order
                is_shared = model.states[order.request].draw_is_shared
                for index, place in enumerate(one.places, len(rows) - len(one.places)):
                    one.tree.inform(place, self.name, rows.entries[index], rows.top_count, is_shared)
                one.tree.regrow()
                room = model.reserve(order.request, min(len(one.tokens) + NODES_PER_PASS, MOST_NODES))
                offers.append((order, self._hit_rate(order) * one.plan(room)))
            if active := model.payoff.worth_a_pass(active, offers):
                all_rows = model.extend([one.take() for one in active])

    def _longest(self, request: Request) -> int:
        return request.settings.speculate_max_draft_token_num or self._usual_limit

    def _hit_rate(self, order: Order) -> float:
        return self.model.states[order.request].record.hit_rate

    def _offer(self, chain: Chain) -> tuple[Order, float]:
        """With the tokens expected from one more guess, less what verifying it costs."""
        order = chain.order
        return order, max(0.0, chain.chance * self._hit_rate(order) - order.terms.least_chance)

    def _grow(self, chain: Chain, row: Row) -> bool:
        request = chain.order.request
        confidence = self.model.states[request].record.confidence(sureness(row))
        return chain.offer(self.model.guess(request, row), confidence, row)


def _refuse_misfits(arguments: PredictorArgument) -> None:
    if arguments.draft_model_name_or_path is None:
        raise PredictorError("speculate_method draft_model needs a model; give draft_model_name_or_path")
    if is_head(arguments.draft_model_name_or_path):
        raise PredictorError(IS_A_HEAD)


ENTRY = DrafterEntry(DraftModel, policy="cost", refuse_misfits=_refuse_misfits, takes_draft_model=True)
