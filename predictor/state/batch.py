"""The flat batch: the rows of one pass, whether prompt, plain decoding, chain or tree."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from predictor.ops.interface import Ops, Plan, Tensor
from predictor.state.draft import NO_DRAFT, Draft


class Feed(NamedTuple):
    """One sequence's part of a pass. Draft node i is stored i slots after the last of `tokens`."""

    tokens: Sequence[int]
    start: int  # tokens already in the cache
    blocks: Sequence[int]
    draft: Draft = NO_DRAFT
    scored: int = 1  # how many of its last rows need logits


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
        tokens += feed.draft.tokens
        end = feed.start + len(feed.tokens)
        if feed.draft.is_chain:
            end += len(feed.draft)
        for slot in range(feed.start, end):
            rows += (sequence, slot, slot, slot + 1, 0, 0)
        if not feed.draft.is_chain:
            for node, path in enumerate(feed.draft.paths):
                # Leading ancestors that lie at their own position are just more prefix.
                moved = [end + n for depth, n in enumerate(path) if n != depth]
                length = end + len(path)
                rows += (sequence, length - 1, end + node, length - len(moved), len(extras), len(moved))
                extras += moved
        scored += range(len(tokens) - feed.scored, len(tokens))
    plan = Plan(
        ops.tensor(np.array(rows, np.int32).reshape(-1, 6)),
        ops.tensor(tables),
        ops.tensor(np.array(extras, np.int32)),
    )
    return FlatBatch(ops.tensor(np.array(tokens, np.int32)), plan, len(tokens), scored)
