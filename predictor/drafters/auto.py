"""Drafts one tree from every source: the request's own text, the memory, and any draft model or head."""

import logging
from collections import OrderedDict
from collections.abc import Sequence

from predictor.drafters._entry import DrafterEntry, Setup
from predictor.drafters.base import BatchDrafter, Order, Step
from predictor.drafters.guessing.guesser import Guesser, Memory, Tree, new_calibration
from predictor.drafters.guessing.memory_file import MemoryFile
from predictor.drafters.head.advisor import HeadAdvisor, load_head, refuse_quantized_head
from predictor.drafters.head.file import is_head
from predictor.drafters.model.advisor import ModelAdvisor
from predictor.drafters.model.loading import load_draft_model
from predictor.state.draft import ROOT, Draft
from predictor.state.request import Request

SHARED_MEMORY = {"entries": 1 << 18, "answer_tokens": 1 << 17}
SCOPE_MEMORY = {"entries": 1 << 16, "answer_tokens": 1 << 16}  # for each of a server's scopes
MOST_SCOPES = 32  # whose memories are kept; the least recently used goes
OWN_MEMORY = {"entries": 1 << 14, "answer_tokens": 16}
NODES_PER_PASS = 8  # fed to the draft model for one request
HEAD_ROUNDS = 2  # in which the head is asked after nodes, once it has been at the committed text
LEAST_HEAD_GAIN = 0.08  # the chance of coming to a node and missing after it, for which it is asked there


class Consultation:
    """The nodes of one request's tree that the draft model has been fed in this step."""

    def __init__(self, order: Order, vocabulary: int) -> None:
        self.order = order
        self._vocabulary = vocabulary  # the draft model's, which may be shorter than the target's
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.fed: dict[float, int] = {0: ROOT}  # from a place's id to its index among them
        self.wanted: list[int] = []  # nodes of the tree to feed next

    def plan(self, tree: Tree, room: int) -> float:
        """Picks the likeliest nodes not yet fed. Returns the chance of coming to one and missing after it."""
        chances = tree.draft.chances(0)
        is_readable = [True]
        for token, parent in zip(tree.draft.tokens, tree.draft.parents, strict=True):
            is_readable.append(token < self._vocabulary and is_readable[parent + 1])
        unfed = [n for n in range(len(chances)) if is_readable[n + 1] and tree.ids[n + 1] not in self.fed]
        self.wanted = unfed[: min(NODES_PER_PASS, room - len(self.tokens))]
        least = self.order.terms.least_chance
        return sum(max(0.0, chances[node] * tree.doubts[node + 1] - least) for node in self.wanted)

    def take(self, tree: Tree) -> tuple[Request, Draft, int]:
        for node in self.wanted:
            self.fed[tree.ids[node + 1]] = len(self.tokens)
            self.tokens.append(tree.draft.tokens[node])
            self.parents.append(self.fed[tree.ids[tree.draft.parents[node] + 1]])
        return self.order.request, Draft(self.tokens, self.parents), len(self.wanted)


class Auto(BatchDrafter):
    top_count = 6

    def __init__(
        self,
        usual_limit: int,
        advisor: ModelAdvisor | HeadAdvisor | None,
        remembers: bool,
        file: MemoryFile | None,
    ) -> None:
        self._usual_limit = usual_limit
        self._advisor = advisor
        self._has_head = isinstance(advisor, HeadAdvisor)
        self._memory = Memory(**SHARED_MEMORY) if remembers else None
        self._scopes: OrderedDict[str, Memory] = OrderedDict()
        self._file = file
        self._has_news = False
        if file and self._memory:
            file.load_into(self._memory)
        # A guess is right less often when sampling, so greedy and sampled requests are calibrated apart.
        self.calibrations = {
            is_greedy: new_calibration(has_head=self._has_head) for is_greedy in (False, True)
        }
        self._guessers: dict[Request, Guesser] = {}

    def start(self, request: Request, is_isolated: bool) -> None:
        memory = self._memory_of(None if is_isolated else request.scope)
        shared = self.calibrations[request.settings.greedy]
        calibration = new_calibration(has_head=self._has_head) if is_isolated else shared
        self._guessers[request] = Guesser(request, memory, calibration, self._has_head)
        self._has_news |= memory is self._memory
        if self._advisor:
            self._advisor.start(request, is_isolated)

    def _memory_of(self, scope: str | None) -> Memory:
        if scope is None or self._memory is None:
            return Memory(**OWN_MEMORY)
        if not scope:
            return self._memory
        if scope not in self._scopes:
            self._scopes[scope] = Memory(**SCOPE_MEMORY)
        self._scopes.move_to_end(scope)
        if len(self._scopes) > MOST_SCOPES:
            self._scopes.popitem(last=False)
        return self._scopes[scope]

    def propose_batch(self, orders: Sequence[Order]) -> list[Draft]:
        trees = {order.request: self._grow(order) for order in orders}
        if isinstance(self._advisor, HeadAdvisor):
            self._consult_head(self._advisor, orders, trees)
        elif self._advisor:
            self._consult(self._advisor, orders, trees)
        return [tree.draft for tree in trees.values()]

    def observe(self, request: Request, step: Step) -> None:
        self._guessers[request].observe(step)
        if isinstance(self._advisor, HeadAdvisor):
            self._advisor.observe(request, step)

    def release(self, request: Request) -> None:
        self._guessers.pop(request).remember_answer()
        if self._advisor:
            self._advisor.release(request)

    def save(self) -> None:
        if self._file and self._memory and self._has_news:
            self._has_news = bool(self._guessers)
            try:
                self._file.save(self._memory)
            except OSError as error:  # the answers matter more than the memory
                logging.getLogger("predictor").warning("draft_memory was not saved: %s", error)

    def _grow(self, order: Order) -> Tree:
        settings = order.request.settings
        limit = min(order.limit, settings.speculate_max_draft_token_num or self._usual_limit)
        tree = self._guessers[order.request].grow(
            limit, order.terms.least_chance, settings.speculate_min_confidence, not order.takes_trees
        )
        if order.terms.least_margin and tree.draft.margins:  # so that no draft model is asked beyond the cut
            weak = (
                n for n, margin in enumerate(tree.draft.margins) if n and margin < order.terms.least_margin
            )
            return tree._replace(draft=tree.draft.first(next(weak, limit)))
        return tree

    def _consult_head(self, head: HeadAdvisor, orders: Sequence[Order], trees: dict[Request, Tree]) -> None:
        """Adds the head's guesses at the committed text, then after the likeliest doubtful nodes."""
        chosen = {o.request: o for o in head.choose(orders, [trees[o.request].doubts[0] for o in orders])}
        if not chosen:
            return
        with head.drafting(list(chosen)) as guesses:
            places: list[tuple[Request, float]] = [(request, 0) for request in chosen]
            for rounds_left in range(HEAD_ROUNDS, -1, -1):
                for (request, place), entries in zip(places, guesses, strict=True):
                    self._guessers[request].inform(place, entries, len(entries) - 1, False)
                informed, places, questions = dict(places), [], []
                for request in informed:
                    trees[request] = tree = self._grow(chosen[request])
                    for node, position in _doubtful_nodes(tree, head.block) if rounds_left else ():
                        places.append((request, tree.ids[node + 1]))
                        questions.append((request, position, tree.draft.tokens[node]))
                if not places:
                    break
                guesses = head.guesses(questions)

    def _consult(self, advisor: ModelAdvisor, orders: Sequence[Order], trees: dict[Request, Tree]) -> None:
        """Asks the draft model at the likeliest doubtful places, and regrows the trees, while that pays."""

        def hit_rate(order: Order) -> float:
            return advisor.seats[order.request].record.hit_rate

        def first_gain(order: Order) -> float:
            """Nodes are planned only to price the pass: a model that finds one token tends to find more."""
            tree = trees[order.request]
            further = Consultation(order, advisor.vocabulary).plan(tree, NODES_PER_PASS) if tree.draft else 0
            return hit_rate(order) * (tree.doubts[0] + further)

        gains = [first_gain(order) for order in orders]
        active = [Consultation(order, advisor.vocabulary) for order in advisor.choose(orders, gains)]
        if not active:
            return
        places: list[list[float]] = [[0] for _ in active]
        all_rows = advisor.catch_up([one.order.request for one in active])
        while active:
            offers = []
            for one, ids, rows in zip(active, places, all_rows, strict=True):
                request = one.order.request
                for index, place in enumerate(ids, len(rows) - len(ids)):
                    self._guessers[request].inform(
                        place, rows.entries[index], rows.top_count, advisor.seats[request].draw_is_shared
                    )
                trees[request] = self._grow(one.order)
                offers.append(
                    (one.order, hit_rate(one.order) * one.plan(trees[request], advisor.room(request)))
                )
            active = advisor.worth_a_pass(active, offers)
            places = [[trees[one.order.request].ids[node + 1] for node in one.wanted] for one in active]
            if active:
                all_rows = advisor.extend([one.take(trees[one.order.request]) for one in active])


def _doubtful_nodes(tree: Tree, block: int) -> list[tuple[int, int]]:
    """The nodes that a head should be asked after, each with the position of its block that comes next."""
    draft, depths, nodes = tree.draft, [0], []
    for node, (parent, chance) in enumerate(zip(draft.parents, draft.chances(0), strict=True)):
        if chance < LEAST_HEAD_GAIN:  # nor is any later node likelier
            break
        depths.append(depths[parent + 1] + 1)
        if depths[-1] < block and chance * tree.doubts[node + 1] >= LEAST_HEAD_GAIN:
            nodes.append((node, depths[-1]))
    return nodes


def _create(setup: Setup) -> Auto:
    memory, file = setup.arguments.draft_memory, None
    if memory not in (None, "none"):
        file = MemoryFile(str(memory), setup.tokenizer, setup.runner.model.config.vocab_size)
    advisor: ModelAdvisor | HeadAdvisor | None = None
    if path := setup.arguments.draft_model_name_or_path:
        advisor = load_head(path, setup.runner) if is_head(path) else load_draft_model(setup)
    return Auto(setup.usual_limit(63), advisor, remembers=memory != "none", file=file)


ENTRY = DrafterEntry(
    _create, policy="cost", refuse_misfits=refuse_quantized_head, takes_draft_model=True, keeps_memory=True
)
