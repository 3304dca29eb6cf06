"""A published head's keys and values, which it makes of the target's hidden states, in the target's cache.

Those states exist only as the target reads, so a head that rests leaves blocks empty for good. It then
attends to the blocks that it has.
"""

import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from predictor.drafters._source import Chunk
from predictor.drafters.head.backlog import Backlog
from predictor.drafters.head.passes import Passes, Place, Tokens
from predictor.drafters.head.published import PublishedHead
from predictor.ops.operands import Plan, Tensor
from predictor.ops.program import Call
from predictor.runtime.hidden_states import HiddenStates, gathered
from predictor.runtime.runner import ModelRunner
from predictor.state.batch import plan_of
from predictor.state.request import Request

MOST_WAITING_PASSES = 16  # whose rows an idle head stores together, to read its weights once


class Span(NamedTuple):
    request: Request
    start: int
    end: int


class PlanRows:
    """A `Plan`, as it is gathered."""

    def __init__(self) -> None:
        self.rows: list[int] = []
        self.tables: list[Sequence[int]] = []
        self.extras = [0]  # an op takes no empty tensor

    def add(self, position: int, slot: int, prefix: int, further: Sequence[int] = ()) -> None:
        """A row of the last table's sequence."""
        self.rows += (len(self.tables) - 1, position, slot, prefix, len(self.extras), len(further))
        self.extras += further

    def __len__(self) -> int:
        return len(self.rows) // 6


class CachedPasses(Passes):
    def __init__(self, head: PublishedHead, target: ModelRunner) -> None:
        assert target.cache.head is not None
        self.head, self.tokens = head, head.tokens
        self._ops, self._cache, self._group = head.ops, target.cache, target.cache.head
        self._block_size = target.cache.block_size
        self._backlogs: WeakKeyDictionary[Request, Backlog] = WeakKeyDictionary()
        self._is_resting = False
        self._group.settle = lambda request: self._store([request])

    def read(self, chunks: Sequence[Chunk]) -> None:
        for chunk in chunks:
            assert chunk.hidden is not None
            backlog = self._backlogs.setdefault(chunk.request, Backlog())
            backlog.is_isolated = chunk.is_isolated
            backlog.add(chunk.start, chunk.hidden.part(0, chunk.end - chunk.start))
        self._store([chunk.request for chunk in chunks])

    def observe(self, request: Request, hidden: HiddenStates, is_isolated: bool) -> None:
        backlog = self._backlogs.setdefault(request, Backlog())
        backlog.is_isolated, backlog.last_step = (
            is_isolated,
            (len(request.tokens) - 1 - len(hidden.rows), hidden),
        )
        backlog.add(*backlog.last_step)

    def rest(self, is_resting: bool, idle: Sequence[Request]) -> None:
        self._is_resting = is_resting
        self._store([one for one in idle if len(self._backlogs[one].parts) >= MOST_WAITING_PASSES])

    def waking_seconds(self, request: Request) -> float:
        backlog = self._backlogs[request]
        return (backlog.end - backlog.start) * self.row_seconds

    def prepare(self, request: Request) -> bool:
        backlog = self._backlogs[request]
        assert backlog.last_step is not None
        backlog.add(*backlog.last_step)
        return self._group.first_writable(self._cache.tables[request], backlog.start) < backlog.end

    @abstractmethod
    def _write(self, spans: Sequence[Span]) -> None:
        """A pass that only stores rows."""

    def _store(self, requests: Sequence[Request]) -> None:
        """A resting head only holds on to the rows of the last block, with which it can wake."""
        spans = []
        for request in requests:
            if (backlog := self._backlogs.get(request)) is None:
                continue
            if self._is_resting and not backlog.is_isolated:
                backlog.drop_before((backlog.end - 1) // self._block_size * self._block_size)
            elif (span := self._unstored(request)).start < span.end:
                spans.append(span)
            else:
                backlog.drop_before(span.end)
        if spans:
            started, rows = time.perf_counter(), sum(end - start for _, start, end in spans)
            self._write(spans)
            self._note_written(spans)
            if rows >= MOST_WAITING_PASSES:  # fewer would time the weights' reading
                self.row_seconds = (time.perf_counter() - started) / rows

    def _unstored(self, request: Request) -> Span:
        backlog, blocks = self._backlogs[request], self._cache.tables[request]
        end = min(backlog.end, len(request.tokens) - self._group.shift, len(blocks) * self._block_size)
        return Span(request, self._group.first_unwritten(blocks, backlog.start, end), end)

    def _note_written(self, spans: Sequence[Span]) -> None:
        for request, start, end in spans:
            self._group.note_written(self._cache.tables[request], start, end)
            self._backlogs[request].drop_before(end)

    def _features(self, spans: Sequence[Span]) -> HiddenStates:
        parts = [part for one in spans for part in self._backlogs[one.request].between(one.start, one.end)]
        return gathered(parts, self._ops)

    def _add_span(self, plan: PlanRows, span: Span) -> int:
        """Its rows see only themselves: nothing reads their results. Returns `_table`'s shift."""
        table, shift = self._table(span.request, span.start)
        plan.tables.append(table)
        for position in range(span.start, span.end):
            plan.add(position, position - shift, 0, (position - shift,))
        return shift

    def _table(self, request: Request, start: int) -> tuple[list[int], int]:
        """Without the unfilled blocks before `start`, and by how many slots that moves the later ones."""
        blocks, first = self._cache.tables[request], start // self._block_size
        held = [*filter(self._group.holds, blocks[:first])]
        return held + blocks[first:], (first - len(held)) * self._block_size

    def _reserve(self, request: Request, slots: int) -> int:
        """Makes room for up to that many, and returns how many the request has."""
        blocks = self._cache.tables[request]
        if slots > len(blocks) * self._block_size:
            slots = min(slots, self._cache.room(blocks))
            self._cache.resize(blocks, max(slots, len(blocks) * self._block_size))
        return slots

    def _plan(self, plan: PlanRows) -> Plan:
        return plan_of(np.array(plan.rows, np.int32), plan.tables, plan.extras, self._ops)

    def _run(
        self,
        name: str,
        indices: Sequence[Sequence[int]],
        inputs: Sequence[Tensor],
        plan: PlanRows | None = None,
    ) -> Sequence[Tensor]:
        call = (
            Call(indices, inputs, self._plan(plan), [self._group.storage]) if plan else Call(indices, inputs)
        )
        return self._ops.run(self.head.programs[name], call)

    def _embeddable(self, tokens: Sequence[int]) -> list[int]:
        """The target's vocabulary may have more padding."""
        return [token if token < self.head.inputs else 0 for token in tokens]

    def _last_tokens(self, places: Sequence[Place]) -> Tokens:
        last = self._embeddable([(path or request.tokens)[-1] for request, path in places])
        return Tokens(self._ops.tensor(np.array([last], np.float32)), range(len(last)))
