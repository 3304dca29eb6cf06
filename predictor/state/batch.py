"""The flat batch: the rows of one pass, whether prompt, plain decoding, chain, tree or block."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from predictor.ops.interface import Ops, Plan, Tensor
from predictor.state.draft import NO_DRAFT, Block, Draft


class Feed(NamedTuple):
    """One sequence's part of a pass. Draft node i is stored i slots after the last of `tokens`."""

    tokens: Sequence[int]
    start: int  # tokens already in the cache
    blocks: Sequence[int]
    draft: Draft = NO_DRAFT
    scored: int = 1  # how many of its last rows need logits
    stored_nodes: int = 0  # leading nodes of the draft that an earlier pass has already stored


class FlatBatch(NamedTuple):
    tokens: Tensor
    plan: Plan
    row_count: int
    scored_rows: list[int]


def flatten(feeds: Sequence[Feed], ops: Ops) -> FlatBatch:
    tokens: list[int] = []
    rows: list[int] = []  # six numbers each, as in Plan
    extras = [0]  # an op takes no empty tensor
    scored: list[int] = []
    tables = np.zeros((len(feeds), max(len(feed.blocks) for feed in feeds)), np.int32)
    for sequence, feed in enumerate(feeds):
        tables[sequence, : len(feed.blocks)] = feed.blocks
        tokens += feed.tokens
        end = feed.start + len(feed.tokens)
        for slot in range(feed.start, end):
            rows += (sequence, slot, slot, slot + 1, 0, 0)
        if isinstance(feed.draft, Block):
            size, copy = feed.draft.size, len(tokens)
            tokens += (feed.tokens[-1], *feed.draft.tokens)
            for offset in range(size):
                rows += (sequence, end - 1 + offset, end + offset, end - 1, len(extras), size)
            extras += range(end, end + size)
            scored += (copy - feed.draft.is_verified, *range(copy + 1, len(tokens)))
            continue
        tokens += feed.draft.tokens[feed.stored_nodes :]
        # What each node sees. One that lies at its own position, as in a chain, just extends the prefix.
        views: list[tuple[int, tuple[int, ...]]] = [(end, ())]
        for slot, parent in enumerate(feed.draft.parents, end):
            prefix, further = views[parent + 1]
            prefix, further = (prefix + 1, ()) if slot == prefix else (prefix, (*further, slot))
            views.append((prefix, further))
            if slot >= end + feed.stored_nodes:
                rows += (sequence, prefix + len(further) - 1, slot, prefix, len(extras), len(further))
                extras += further
        scored += range(len(tokens) - feed.scored, len(tokens))
    plan = Plan(
        ops.tensor(np.array(rows, np.int32).reshape(-1, 6)),
        ops.tensor(tables),
        ops.tensor(np.array(extras, np.int32)),
    )
    return FlatBatch(ops.tensor(np.array(tokens, np.int32)), plan, len(tokens), scored)
