"""The flat batch: the rows of one pass, whether prompt, plain decoding, chain or tree."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from predictor.ops.interface import Ops
from predictor.ops.operands import Plan, Recurrence
from predictor.state.draft import NO_DRAFT, Draft


class Feed(NamedTuple):
    """One sequence's part of a pass. Draft node i is stored i slots after the last of `tokens`."""

    tokens: Sequence[int]
    start: int  # tokens already in the cache
    blocks: Sequence[int]
    draft: Draft = NO_DRAFT
    scored: int = 1  # how many of its last rows need logits
    stored_nodes: int = 0  # leading nodes of the draft that an earlier pass has already stored
    is_long: bool = False  # as in LongRope, of the whole text. The keys in `blocks` are of the same kind
    also_scored: range = range(0)  # positions before those rows, whose logits come before theirs


class FlatBatch(NamedTuple):
    tokens: list[int]
    plan: Plan
    scored_rows: list[int]
    feed_rows: list[range]
    rows: list[int]  # the plan's, flat, with no position marked as long
    recurrence: Recurrence | None = None  # for a model with recurrent layers

    @property
    def positions(self) -> list[int]:
        return self.rows[1::6]


def plan_of(
    rows: NDArray[np.int32], tables: Sequence[Sequence[int]], extras: Sequence[int], ops: Ops
) -> Plan:
    padded = np.zeros((len(tables), max(map(len, tables))), np.int32)
    for sequence, blocks in enumerate(tables):
        padded[sequence, : len(blocks)] = blocks
    return Plan(ops.tensor(rows.reshape(-1, 6)), ops.tensor(padded), ops.tensor(np.array(extras, np.int32)))


def flatten(feeds: Sequence[Feed], ops: Ops) -> FlatBatch:
    tokens: list[int] = []
    rows: list[int] = []  # six numbers each, as in Plan
    extras = [0]  # an op takes no empty tensor
    scored: list[int] = []
    feed_rows = []
    for sequence, feed in enumerate(feeds):
        first, end, draft, stored = len(tokens), feed.start + len(feed.tokens), feed.draft, feed.stored_nodes
        tokens += feed.tokens
        for slot in range(feed.start, end):
            rows += (sequence, slot, slot, slot + 1, 0, 0)
        tokens += draft.fed[stored:]
        for slot, (position, prefix, further) in enumerate(draft.views(end)[stored:], end + stored):
            rows += (sequence, position, slot, prefix, len(extras), len(further))
            extras += further
        scored += (first + position - feed.start for position in feed.also_scored)
        scored += draft.scored_rows(len(tokens), feed.scored)
        feed_rows.append(range(first, len(tokens)))
    marked = np.array(rows, np.int32).reshape(-1, 6)
    for feed, own in zip(feeds, feed_rows, strict=True):
        if feed.is_long:
            marked[own.start : own.stop, 1] ^= ~0
    plan = plan_of(marked, [feed.blocks for feed in feeds], extras, ops)
    return FlatBatch(tokens, plan, scored, feed_rows, rows)
