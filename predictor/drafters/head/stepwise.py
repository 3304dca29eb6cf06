"""The passes of EAGLE-3 and MTP: one for each position, on the head's own states.

Slot t holds the row of the target's state at t and of token t + 1. Drafted rows follow in the order of their
making, and are never kept: an accepted token's row is made again, of the target's state.
"""

from collections.abc import Sequence
from itertools import groupby

from predictor.drafters.head.cached import CachedPasses, PlanRows, Span
from predictor.drafters.head.passes import MOST_BRANCHES, Logits, Place, Tokens
from predictor.drafters.head.published import PublishedHead
from predictor.ops.operands import Tensor
from predictor.runtime.runner import ModelRunner
from predictor.state.request import Request


class StepwisePasses(CachedPasses):
    length = 16
    rounds = length - 1
    is_stepwise = True

    def __init__(self, head: PublishedHead, target: ModelRunner) -> None:
        super().__init__(head, target)
        self._states: Tensor = None  # of the last pass
        self._rows: dict[Place, int] = {}  # and its places
        self._slots: dict[Place, tuple[int, ...]] = {}  # of the drafted rows down to each place
        self._ends: dict[Request, int] = {}  # of the slots in use

    def lookahead(self) -> int:
        return self.rounds * MOST_BRANCHES

    def begin(self, requests: Sequence[Request]) -> Logits:
        spans = [
            Span(request, min(start, end - 1), end) for request, start, end in map(self._unstored, requests)
        ]
        logits, self._states = self._first(spans, scores=True)
        self._note_written(spans)
        self._rows = {(request, ()): row for row, request in enumerate(requests)}
        self._slots, self._ends = dict.fromkeys(self._rows, ()), {span.request: span.end for span in spans}
        return Logits(logits)

    def admits(self, place: Place) -> bool:
        request, path = place
        parent, slot = (request, path[:-1]), self._ends[request]
        if not (super().admits(place) and parent in self._rows and self._reserve(request, slot + 1) > slot):
            return False
        self._slots[place], self._ends[request] = (*self._slots[parent], slot), slot + 1
        return True

    def extend(self, places: Sequence[Place], tokens: Tokens | None = None) -> Logits:
        tokens, plan = tokens or self._last_tokens(places), PlanRows()
        for request, own in groupby(places, lambda place: place[0]):
            end = len(request.tokens) - 1
            table, shift = self._table(request, end - 1)
            plan.tables.append(table)
            for place in own:
                slots = [slot - shift for slot in self._slots[place]]
                plan.add(end + len(slots) - 1, slots[-1], end - shift, slots)
        parents = [self._rows[request, path[:-1]] for request, path in places]
        indices = parents, tokens.items, range(len(places))
        logits, self._states = self._run("further", indices, (self._states, tokens.tensor), plan)
        self._rows = {place: row for row, place in enumerate(places)}
        return Logits(logits)

    def _write(self, spans: Sequence[Span]) -> None:
        self._first(spans, scores=False)

    def _first(self, spans: Sequence[Span], scores: bool) -> Sequence[Tensor]:
        """If it `scores`, each span's last row sees all before it, and goes on to give logits."""
        plan, features, tokens, scored = PlanRows(), self._features(spans), list[int](), []
        for span in spans:
            shift = self._add_span(plan, span._replace(end=span.end - scores))
            tokens += span.request.tokens[span.start + 1 : span.end + 1]
            if scores:
                scored.append(len(plan))
                plan.add(span.end - 1, span.end - 1 - shift, span.end - shift)
        return self._run("first", (features.rows, self._embeddable(tokens), scored), [features.tensor], plan)
