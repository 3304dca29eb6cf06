"""The passes of DFlash and DSpark: one for a whole block, whose first row is the last token, the anchor.

Slot t holds keys and values made of the target's state at t. The block's own follow, and are never kept.
"""

from collections.abc import Hashable, Sequence

from predictor.drafters.head.cached import CachedPasses, PlanRows, Span
from predictor.drafters.head.passes import Logits, Path, Place, Tokens
from predictor.drafters.head.published import PublishedHead
from predictor.models.heads.base import Sight
from predictor.ops.operands import Tensor
from predictor.runtime.runner import ModelRunner
from predictor.state.request import Request


class BlockPasses(CachedPasses):
    def __init__(self, head: PublishedHead, target: ModelRunner) -> None:
        super().__init__(head, target)
        assert head.block is not None
        self._block = head.block
        self.length = head.block.size - head.block.first_row
        self.rounds = self.length - 1
        self._has_confidence = head.programs["guess"].tapped is not None
        self._logits: Tensor = None  # of the rows that draft
        self._states: Tensor = None
        self._rows: dict[Request, range] = {}  # each one's, in those two

    def lookahead(self) -> int:
        return self._block.size - 1

    def key(self, path: Path) -> Hashable:
        return len(path), path[-1:] if self._block.reads_previous else ()

    def prepare(self, request: Request) -> bool:
        return super().prepare(request) and self._size(request) > self._block.first_row

    def begin(self, requests: Sequence[Request]) -> Logits:
        if spans := [span for span in map(self._unstored, requests) if span.start < span.end]:
            self._write(spans)
            self._note_written(spans)
        block, sizes = self._block, {request: self._size(request) for request in requests}
        tokens, scored, self._rows = list[int](), list[int](), {}
        for request, size in sizes.items():
            self._rows[request] = range(len(scored), len(scored) + size - block.first_row)
            scored += range(len(tokens) + block.first_row, len(tokens) + size)
            tokens += self._embeddable(request.tokens[-1:]) + [block.mask_token] * (size - 1)
        inputs: Sequence[Tensor] = ()
        for number, sight in enumerate(block.sights):
            plan = PlanRows()
            for request, size in sizes.items():
                self._add_block(plan, request, size, sight)
            inputs = self._run(f"layers.{number}", ((), tokens), inputs, plan)[:1]
        places: list[Place] = [(request, ()) for request in requests]
        self._logits, self._states = self._run("output", ((), (), scored), inputs)
        return self.extend(places)

    def admits(self, place: Place) -> bool:
        return len(place[1]) < len(self._rows[place[0]])

    def extend(self, places: Sequence[Place], tokens: Tokens | None = None) -> Logits:
        indices: list[Sequence[int]] = [[self._rows[request][len(path)] for request, path in places]]
        inputs = [self._logits]
        if self._block.reads_previous:
            tokens = tokens or self._last_tokens(places)
            indices.append(tokens.items)
            inputs.append(tokens.tensor)
        if not self._has_confidence:
            return Logits(self._run("guess", indices, inputs)[0])
        return Logits(*self._run("guess", indices, [*inputs, self._states]))

    def _write(self, spans: Sequence[Span]) -> None:
        plan, features = PlanRows(), self._features(spans)
        for span in spans:
            self._add_span(plan, span)
        self._run("context", [features.rows], [features.tensor], plan)

    def _size(self, request: Request) -> int:
        """Rows see later masks, so a block is whole however short the draft, unless the cache is full."""
        anchor = len(request.tokens) - 1
        return self._reserve(request, anchor + self._block.size) - anchor

    def _add_block(self, plan: PlanRows, request: Request, size: int, sight: Sight) -> None:
        """The op's own window would count back from the block's end. So the table is turned to begin at the
        first block that all rows see, and what a row sees before that is listed slot by slot.
        """
        position = len(request.tokens) - 1
        table, shift = self._table(request, position)
        anchor, window, views = position - shift, sight.window, []
        for slot in range(anchor, anchor + size):
            low, high = 0, slot + 1 if sight.is_causal else anchor + size
            if window:
                low = max(anchor - window if sight.from_anchor else slot + 1 - window, 0)
                high = high if sight.from_anchor else min(high, slot + window)
            views.append((slot, low, high))
        skipped = -(-views[-1][1] // self._block_size)
        cut, total = skipped * self._block_size, len(table) * self._block_size
        plan.tables.append(table[skipped:] + table[:skipped])
        for slot, low, high in views:
            before = range(low - cut + total, min(high, cut) - cut + total)
            plan.add(slot + shift, (slot - cut) % total, max(high - cut, 0), before)
