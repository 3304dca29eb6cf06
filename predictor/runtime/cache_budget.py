"""How the KV cache's memory is divided between layers that keep every token, slide or are recurrent."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from predictor.arguments import LONGEST_DRAFT
from predictor.errors import PredictorError
from predictor.ops.interface import Ops
from predictor.ops.operands import CacheShape, StateShape
from predictor.state.window_group import window_blocks

MOST_SLOTS = 1 << 28  # what the ops can index
WINDOWS_WORTH_HAVING = 3  # for a sequence: its own, and those that end its system prompt and its prompt
SNAPSHOTS, SNAPSHOTS_PER_SEQUENCE = 16, 4  # of recurrent states
USUAL_DRAFT = 64  # nodes, which the log of recurrent layers has for each sequence


class StateBudget(NamedTuple):
    frames: int
    entries: int  # of the log
    size: int  # in bytes


def divide_states(
    shapes: Sequence[StateShape], memory: int, sequences: int, block_bytes: int, context_blocks: int
) -> StateBudget:
    """For all models' recurrent layers, which come first. Keys and values get the rest."""
    frame, entry = (4 * sum(sizes) for sizes in zip(*shapes, strict=True))
    if memory < frame + entry + block_bytes:
        raise PredictorError(
            f"the KV cache has {memory} bytes, and a request's recurrent state and first block take "
            f"{frame + entry + block_bytes}; raise kv_cache_memory"
        )
    memory -= entry + block_bytes
    running = max(1, min(sequences, memory // 2 // frame))
    left = memory - running * frame
    entries = min(LONGEST_DRAFT + USUAL_DRAFT * running, left // 8 // entry)
    left -= entries * entry
    spare = max(left // 4, left - running * context_blocks * block_bytes)
    frames = running + min(SNAPSHOTS + SNAPSHOTS_PER_SEQUENCE * running, spare // frame)
    return StateBudget(frames, 1 + entries, frames * frame + (1 + entries) * entry)


class Budget(NamedTuple):
    blocks: int
    windows: dict[CacheShape, int]  # the target's groups that have blocks of their own, and how many


def divide_memory(
    ops: Ops,
    shapes: Sequence[Sequence[CacheShape]],
    memory: int,
    sequences: int,
    context_blocks: int,
    pass_blocks: int,
) -> Budget:
    """`shapes` are each model's, the target's first. `pass_blocks` are as in `WindowGroup`."""
    all_bytes = sum(ops.block_bytes(shape) for own in shapes for shape in own)
    most = min(sequences * context_blocks, MOST_SLOTS // shapes[0][0].block_size)
    even = min(most, memory // all_bytes)  # if all groups had the same blocks
    if even < 1:
        raise PredictorError(
            f"the KV cache has {memory} bytes, and one block takes {all_bytes}; "
            "raise kv_cache_memory or lower block_size"
        )
    sliding = {
        shape: ops.block_bytes(shape)
        for shape in shapes[0]
        if shape.window and window_blocks(shape) + pass_blocks <= min(even, context_blocks - 1)
    }
    if not sliding:
        return Budget(even, {})
    block_bytes = all_bytes - sum(sliding.values())
    one = sum(window_blocks(shape) * size for shape, size in sliding.items())  # a sequence's windows
    left = memory - pass_blocks * sum(sliding.values())  # the sequences of a step share a prefill chunk
    after_context = left - context_blocks * block_bytes
    share = max(
        one,
        min(sequences * one, max(after_context, left // 2)),  # running ones may cost context
        min(WINDOWS_WORTH_HAVING * sequences * one, after_context, left // 4),  # kept ones may not
        left - most * block_bytes,
    )
    # With no more than `even`, they leave the other groups at least as many.
    windows = {shape: min(even, pass_blocks + window_blocks(shape) * share // one) for shape in sliding}
    rest = memory - sum(windows[shape] * size for shape, size in sliding.items())
    # If all layers slide, a block is only an entry of the tables and of the prefix index.
    blocks = rest // block_bytes if block_bytes else math.ceil(share / one) * context_blocks
    return Budget(min(most, blocks), windows)
