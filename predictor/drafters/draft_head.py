"""Drafts with a head that reads the target's hidden states: a published one, or one of `train-head`."""

from collections.abc import Sequence
from dataclasses import dataclass

from predictor.arguments import PredictorArgument
from predictor.drafters._entry import UNCUT_LENGTH, DrafterEntry, Setup
from predictor.drafters._payoff import Payoff
from predictor.drafters._source import BatchSource, Chunk, MergedTree
from predictor.drafters.base import Order, Step
from predictor.drafters.head.blockwise import BlockPasses
from predictor.drafters.head.drafting import BlindDrafting, Drafting
from predictor.drafters.head.file import is_head, read_head
from predictor.drafters.head.guesses import Chooser
from predictor.drafters.head.network import HeadNetwork
from predictor.drafters.head.passes import MOST_BRANCHES, Passes, Path
from predictor.drafters.head.record import Record
from predictor.drafters.head.stepwise import StepwisePasses
from predictor.drafters.head.trained import TrainedPasses
from predictor.drafters.head.tree import Growth
from predictor.errors import PredictorError
from predictor.runtime.hidden_states import HiddenStates
from predictor.runtime.runner import require_decoder
from predictor.runtime.sampler import Sampler
from predictor.state.draft import NO_DRAFT, ROOT, Draft
from predictor.state.request import Request

LEAST_GAIN = 0.08  # the chance of coming to a node and missing after it, for which it is asked there


@dataclass
class RequestState:
    record: Record
    is_isolated: bool
    drafting: Drafting | None = None  # of this step, by which the head is graded


class DraftHead(BatchSource):
    name = "draft_head"

    def __init__(
        self, network: Passes, usual_limit: int, chooser: Chooser | None = None, draws_at_random: bool = False
    ) -> None:
        """A head that gives logits has a `chooser`. `draws_at_random` is as in `Chooser`."""
        self.network = network
        self.payoff, self.further_payoff = Payoff(), Payoff()  # of a step's first pass, and of the others
        self.waits_once = False
        """For a whole draft, as suits a GPU."""
        self._usual_limit, self._chooser = usual_limit, chooser
        self._draws_at_random = draws_at_random and chooser is not None
        self._records = {is_greedy: network.new_record() for is_greedy in (False, True)}
        self._requests: dict[Request, RequestState] = {}

    def read(self, chunks: Sequence[Chunk]) -> None:
        self.network.read(chunks)

    def lookahead(self, request: Request) -> int:
        return self.network.lookahead()

    def start(self, request: Request, is_isolated: bool) -> None:
        record = self.network.new_record() if is_isolated else self._records[request.settings.greedy]
        self._requests[request] = RequestState(record, is_isolated)

    def observe(self, request: Request, step: Step) -> None:
        own = self._requests[request]
        for count, token in enumerate(step.tokens if own.drafting else ()):
            if own.drafting and (guess := own.drafting.known((request, tuple(step.tokens[:count])))):
                choice, probability = guess.choices[0] if guess.choices else (ROOT, 0.0)
                own.record.add(probability, choice == token, is_wild=token not in dict(guess.choices))
        own.drafting = None
        self.network.observe(request, emitting_rows(step), own.is_isolated)

    def release(self, request: Request) -> None:
        del self._requests[request]

    def propose_batch(self, orders: Sequence[Order]) -> list[Draft]:
        drafts = {}
        if chosen := self._choose([(order, 1.0) for order in orders]):
            drafting = self._begin(chosen)
            growths = [*map(self._growth, chosen)]
            self._grow(growths, drafting, is_priced=not self.waits_once)
            self._time(drafting)
            for one in growths:
                request = one.order.request
                is_random = self._draws_at_random and self._draws(request) and not one.order.takes_trees
                drafts[request] = one.draft(self.name, is_random)
        return [drafts.get(order.request, NO_DRAFT) for order in orders]

    def add_guesses(self, trees: Sequence[MergedTree]) -> None:
        """At the committed text, then after the likeliest doubtful nodes."""
        tree_of = {tree.order.request: tree for tree in trees}
        if not (chosen := self._choose([(tree.order, tree.doubts[0]) for tree in trees])):
            return
        drafting = self._begin(chosen)
        asked: dict[Request, dict[float, Path]] = {order.request: {0.0: ()} for order in chosen}
        for rounds_left in range(self.network.rounds, -1, -1):
            offers, wanted = [], []
            for request, paths in asked.items():
                tree, guesses = tree_of[request], {at: drafting.known((request, paths[at])) for at in paths}
                if answers := {at: guess for at, guess in guesses.items() if guess and guess.choices}:
                    for at, guess in answers.items():
                        tree.inform(at, self.name, guess.entries, guess.top_count, self._draws(request))
                    tree.regrow()
                    doubtful, gain = _doubtful_places(tree, self._allowed(tree.order, self.network.length))
                    offers.append((tree.order, gain * self._record(tree.order).hit_rate))
                    wanted.append((request, doubtful))
            asked = dict(wanted if self.waits_once else self.further_payoff.worth_a_pass(wanted, offers))
            if not (asked and rounds_left):
                break
            drafting.ask([(request, path) for request, paths in asked.items() for path in paths.values()])
        self._time(drafting)

    def _choose(self, doubts: Sequence[tuple[Order, float]]) -> list[Order]:
        """The orders to draft for, given the chance that each has no right guess without the head."""
        network = self.network
        reach = 1 if network.is_stepwise else network.length
        gains = {
            order.request: self._record(order).gain(reach, order.terms.least_chance) for order, _ in doubts
        }
        offers = [(order, gains[order.request] * doubt) for order, doubt in doubts]
        wanted = self.payoff.choose(offers, lambda order: network.waking_seconds(order.request))
        chosen = [order for order in wanted if network.prepare(order.request)]
        if priced := [order for order, _ in doubts if order.terms.token_rate]:
            price = priced[0].terms.token_rate * self.payoff.seconds
            is_resting = sum(gains[order.request] for order in priced) <= price
            drafting = {order.request for order in chosen}
            network.rest(is_resting, [order.request for order in priced if order.request not in drafting])
        return chosen

    def _begin(self, orders: Sequence[Order]) -> Drafting:
        """Runs the first pass, or if it `waits_once`, all that a usual tree would want."""
        requests = [order.request for order in orders]
        if self.waits_once and self._chooser:
            hit_rates = {order.request: self._record(order).hit_rate for order in orders}
            drafting: Drafting = (blind := BlindDrafting(self.network, self._chooser, hit_rates))
            blind.begin(requests)
            self._grow(
                [Growth(order, self._limit(order), 1.0, 0.0) for order in orders], blind, is_priced=True
            )
            blind.fetch()
        else:
            drafting = Drafting(self.network, self._chooser, {*filter(self._draws, requests)})
            drafting.begin(requests)
        for request in requests:
            self._requests[request].drafting = drafting
        return drafting

    def _grow(self, growing: Sequence[Growth], drafting: Drafting, is_priced: bool) -> None:
        for _ in range(self.network.length):
            drafting.ask([place for one in growing for place in one.places])
            for one in growing:
                one.extend([drafting.known(place) for place in one.places])
            growing = [one for one in growing if one.tips]
            if is_priced:
                offers = [(one.order, one.gain(self._record(one.order).hit_rate)) for one in growing]
                growing = self.further_payoff.worth_a_pass(growing, offers)
            if not growing:
                break

    def _time(self, drafting: Drafting) -> None:
        first, *further = drafting.seconds
        self.payoff.add_pass(first)
        # Without any, the price falls, so that a stall can't rule them out for good.
        for seconds in further or [self.further_payoff.seconds * 0.9]:
            self.further_payoff.add_pass(seconds)

    def _draws(self, request: Request) -> bool:
        """With the target's own noise, if that is what it will be held against: it then hits more often."""
        if request.settings.greedy or self._chooser is None or self.waits_once:
            return False
        return self._draws_at_random or not self._requests[request].is_isolated

    def _record(self, order: Order) -> Record:
        return self._requests[order.request].record

    def _growth(self, order: Order) -> Growth:
        least_confidence = order.request.settings.speculate_min_confidence
        return Growth(order, self._limit(order), self._record(order).trust, least_confidence)

    def _limit(self, order: Order) -> int:
        asked = order.request.settings.speculate_max_draft_token_num or self._usual_limit
        return self._allowed(order, min(order.limit, asked))

    def _allowed(self, order: Order, nodes: int) -> int:
        """Where rows have a price, a new head starts slowly: no cost is known yet that would stop it."""
        own = self._requests[order.request]
        return min(nodes, own.record.allowance) if order.terms.least_chance and not own.is_isolated else nodes


def emitting_rows(step: Step) -> HiddenStates:
    """Of the rows that gave the step's tokens."""
    hidden = step.rows.hidden
    assert hidden is not None
    rows = [hidden.rows[node + 1] for node in [ROOT, *step.path][: len(step.tokens)]]
    return HiddenStates(hidden.tensor, hidden.depths, rows)


def _doubtful_places(tree: MergedTree, length: int) -> tuple[dict[float, Path], float]:
    """Where the head should be asked, and the chance of coming to one of those and missing after it."""
    draft, places, total = tree.draft, dict[float, Path](), 0.0
    paths: list[Path] = [()]
    for node, (parent, chance) in enumerate(zip(draft.parents, draft.chances(0), strict=True)):
        if chance < LEAST_GAIN or len(places) == MOST_BRANCHES:  # nor is any later node likelier
            break
        paths.append((*paths[parent + 1], draft.tokens[node]))
        if len(paths[-1]) < length and (gain := chance * tree.doubts[node + 1]) >= LEAST_GAIN:
            places[tree.places[node + 1]] = paths[-1]
            total += gain
    return places, total


def load_head(setup: Setup, is_alone: bool = True) -> DraftHead:
    """Also has the runner keep the hidden states that the head reads."""
    runner, head, target = setup.runner, setup.head, require_decoder(setup.runner.model)
    if head is None:
        file = read_head(str(setup.arguments.draft_model_name_or_path), target)
        runner.tap(file.depths)
        trained = TrainedPasses(HeadNetwork(file.weights, target.embedding, target.ops))
        return DraftHead(trained, setup.usual_limit(32, uncut=trained.length))
    runner.tap(head.depths)
    network = BlockPasses(head, runner) if head.block else StepwisePasses(head, runner)
    vocabulary, is_random = target.config.vocab_size, is_alone and setup.verifier_takes_random_drafts
    chooser = Chooser(head, Sampler(head.ops, vocabulary, setup.end_tokens), vocabulary, is_random)
    usual_limit = setup.usual_limit(32, uncut=network.length if head.block else UNCUT_LENGTH)
    drafter = DraftHead(network, usual_limit, chooser, is_random)
    drafter.waits_once = head.ops.device != "cpu" and not is_random
    return drafter


def refuse_quantized_head(arguments: PredictorArgument) -> None:
    if arguments.draft_model_quant_type and is_head(str(arguments.draft_model_name_or_path)):
        raise PredictorError("a head of train-head always runs in 8 bits; leave out draft_model_quant_type")


ENTRY = DrafterEntry(
    load_head,
    policy="cost",
    refuse_misfits=refuse_quantized_head,
    takes_draft_model=True,
    takes_head=True,
    needs_head=True,
)
