"""Drafts several tokens from the target's hidden states, with one pass of a trained head."""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from predictor.arguments import PredictorArgument
from predictor.drafters._entry import DrafterEntry, Setup
from predictor.drafters._payoff import Payoff
from predictor.drafters._source import BatchSource, MergedTree
from predictor.drafters.base import Order, Step
from predictor.drafters.head.file import is_head, read_head
from predictor.drafters.head.network import HeadNetwork
from predictor.drafters.head.record import Record
from predictor.drafters.head.tree import Growth
from predictor.errors import PredictorError
from predictor.runtime.hidden_states import HiddenStates
from predictor.runtime.row import RAW_LOGPROB, TOKEN
from predictor.runtime.runner import require_decoder
from predictor.state.draft import NO_DRAFT, ROOT, Draft
from predictor.state.request import Request

ROUNDS = 2  # in which it is asked after nodes of a merged tree, once it has been at the committed text
LEAST_GAIN = 0.08  # the chance of coming to a node and missing after it, for which it is asked there


@dataclass
class RequestState:
    record: Record
    hidden: Any = None  # of the row that gave the request's last token
    row: int = 0  # its own, in the head's last pass
    first_guess: tuple[int, float] | None = None


class DraftHead(BatchSource):
    name = "draft_head"

    def __init__(self, network: HeadNetwork, usual_limit: int) -> None:
        self.payoff = Payoff()
        self._network = network
        self._usual_limit = usual_limit
        self._records = {is_greedy: Record() for is_greedy in (False, True)}
        self._requests: dict[Request, RequestState] = {}
        self._states: Any = None  # of its last pass

    def start(self, request: Request, is_isolated: bool) -> None:
        self._requests[request] = RequestState(
            Record() if is_isolated else self._records[request.settings.greedy]
        )

    def observe(self, request: Request, step: Step) -> None:
        own = self._requests[request]
        if own.first_guess:
            token, probability = own.first_guess
            own.record.add(probability, token == step.tokens[0])
        own.hidden, own.first_guess = last_hidden(step), None

    def release(self, request: Request) -> None:
        del self._requests[request]

    def propose_batch(self, orders: Sequence[Order]) -> list[Draft]:
        chosen = self.payoff.choose([(order, self._hit_rate(order)) for order in orders])
        growths = {order.request: self._growth(order) for order in chosen}
        if growths:
            with self._drafting(list(growths)) as guesses:
                growing = list(growths.values())
                for position in range(1, self._network.length + 1):
                    rows = iter(guesses[:, 1:].tolist())
                    for growth in growing:
                        growth.extend([next(rows) for _ in growth.tips])
                    growing = [growth for growth in growing if growth.tips]
                    if not growing or position == self._network.length:
                        break
                    guesses = self._guesses(
                        [
                            (one.order.request, position, one.nodes[n].token)
                            for one in growing
                            for n in one.tips
                        ]
                    )
        return [growths[order.request].draft() if order.request in growths else NO_DRAFT for order in orders]

    def add_guesses(self, trees: Sequence[MergedTree]) -> None:
        """At the committed text, then after the likeliest doubtful nodes."""
        tree_of = {tree.order.request: tree for tree in trees}
        chosen = self.payoff.choose(
            [(tree.order, self._hit_rate(tree.order) * tree.doubts[0]) for tree in trees]
        )
        places = [(tree_of[order.request], 0.0) for order in chosen]
        if not places:
            return
        with self._drafting([order.request for order in chosen]) as guesses:
            for rounds_left in range(ROUNDS, -1, -1):
                for (tree, place), entries in zip(places, guesses, strict=True):
                    tree.inform(place, self.name, entries, len(entries) - 1)
                informed, places, questions = dict(places), [], []
                for tree in informed:
                    tree.regrow()
                    for node, position in _doubtful_nodes(tree, self._network.length) if rounds_left else ():
                        places.append((tree, tree.places[node + 1]))
                        questions.append((tree.order.request, position, tree.draft.tokens[node]))
                if not places:
                    break
                guesses = self._guesses(questions)

    @contextlib.contextmanager
    def _drafting(self, requests: Sequence[Request]) -> Iterator[NDArray[Any]]:
        """Runs the head's one pass, and gives its guesses at each request's next token.

        All the time within the context counts as the head's cost.
        """
        started, states = time.perf_counter(), [self._requests[request] for request in requests]
        last = [request.tokens[-1] for request in requests]
        self._states = self._network.states([own.hidden for own in states], last)
        guesses = self._network.guesses(self._states, [(row, 0, token) for row, token in enumerate(last)])
        for row, own in enumerate(states):
            token, logprob = guesses.item(row, 0, TOKEN), guesses.item(row, 0, RAW_LOGPROB)
            own.row, own.first_guess = row, (int(token), math.exp(logprob))
        yield guesses
        self.payoff.add_pass(time.perf_counter() - started)

    def _guesses(self, places: Sequence[tuple[Request, int, int]]) -> NDArray[Any]:
        """While `_drafting`: each place is a request, a position of its draft, and the token before it."""
        rows = [(self._requests[request].row, position, token) for request, position, token in places]
        return self._network.guesses(self._states, rows)

    def _hit_rate(self, order: Order) -> float:
        return self._requests[order.request].record.hit_rate

    def _growth(self, order: Order) -> Growth:
        wanted = order.request.settings.speculate_max_draft_token_num or self._usual_limit
        return Growth(order, min(order.limit, wanted), self._requests[order.request].record.trust)


def last_hidden(step: Step) -> HiddenStates:
    """Of the row that gave the step's last token."""
    assert step.rows.hidden is not None
    return step.rows.hidden.part([ROOT, *step.path][len(step.tokens) - 1] + 1, 1)


def _doubtful_nodes(tree: MergedTree, length: int) -> list[tuple[int, int]]:
    """The nodes that the head should be asked after, each with the position of its draft that comes next."""
    draft, depths, nodes = tree.draft, [0], []
    for node, (parent, chance) in enumerate(zip(draft.parents, draft.chances(0), strict=True)):
        if chance < LEAST_GAIN:  # nor is any later node likelier
            break
        depths.append(depths[parent + 1] + 1)
        if depths[-1] < length and chance * tree.doubts[node + 1] >= LEAST_GAIN:
            nodes.append((node, depths[-1]))
    return nodes


def load_head(setup: Setup) -> DraftHead:
    """Also has the runner keep the hidden states that the head reads."""
    target = require_decoder(setup.runner.model)
    file = read_head(str(setup.arguments.draft_model_name_or_path), target)
    setup.runner.tap(file.depths)
    network = HeadNetwork(file.weights, target.embedding, target.ops)
    return DraftHead(network, setup.usual_limit(32, uncut=network.length))


def refuse_quantized_head(arguments: PredictorArgument) -> None:
    if arguments.draft_model_quant_type and is_head(str(arguments.draft_model_name_or_path)):
        raise PredictorError("a draft head always runs in 8 bits; leave out draft_model_quant_type")


def _refuse_misfits(arguments: PredictorArgument) -> None:
    if arguments.draft_model_name_or_path is None:
        raise PredictorError("speculate_method draft_head needs a head; give draft_model_name_or_path")
    refuse_quantized_head(arguments)


ENTRY = DrafterEntry(load_head, policy="cost", refuse_misfits=_refuse_misfits, takes_draft_model=True)
