"""What a draft model is fed for one request in a step: its own chain, or nodes of a merged tree."""

from predictor.drafters._source import MergedTree
from predictor.drafters.base import Order
from predictor.runtime.row import Row
from predictor.state.draft import ROOT, Draft
from predictor.state.request import Request

NODES_PER_PASS = 8  # of a merged tree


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


class FedNodes:
    """The nodes of a merged tree that the model has been fed."""

    def __init__(self, tree: MergedTree, vocabulary: int) -> None:
        self.tree = tree
        self._vocabulary = vocabulary  # the draft model's, which may be shorter than the target's
        self.tokens: list[int] = []
        self._parents: list[int] = []
        self._fed: dict[float, int] = {0: ROOT}  # from a place to its index among them
        self._wanted: list[int] = []  # nodes of the tree to feed next
        self.places: list[float] = [0]  # that the last pass was for

    def plan(self, room: int) -> float:
        """Picks the likeliest nodes not yet fed. Returns the chance of coming to one and missing after it."""
        tree = self.tree
        chances = tree.draft.chances(0)
        is_readable = [True]
        for token, parent in zip(tree.draft.tokens, tree.draft.parents, strict=True):
            is_readable.append(token < self._vocabulary and is_readable[parent + 1])
        unfed = [n for n in range(len(chances)) if is_readable[n + 1] and tree.places[n + 1] not in self._fed]
        self._wanted = unfed[: min(NODES_PER_PASS, room - len(self.tokens))]
        least = tree.order.terms.least_chance
        return sum(max(0.0, chances[node] * tree.doubts[node + 1] - least) for node in self._wanted)

    def take(self) -> tuple[Request, Draft, int]:
        """What was planned, for `DraftRunner.extend`."""
        tree = self.tree
        self.places = [tree.places[node + 1] for node in self._wanted]
        for node, place in zip(self._wanted, self.places, strict=True):
            self._fed[place] = len(self.tokens)
            self.tokens.append(tree.draft.tokens[node])
            self._parents.append(self._fed[tree.places[tree.draft.parents[node] + 1]])
        return tree.order.request, Draft(self.tokens, self._parents), len(self._wanted)
