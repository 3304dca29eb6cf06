"""Runs given tokens through a model, outside the step loop."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from predictor.ops.machine import free_memory, reserve_memory
from predictor.ops.operands import Tensor
from predictor.runtime.runner import ModelRunner
from predictor.state.batch import Feed
from predictor.state.cache_groups import Branches
from predictor.state.prefix_index import Prefix, Text

ROW_COUNTS = (1, 2, 4, 8, 16)
COST_CONTEXT = 128
PREFILL_ROWS, SCORED_ROWS = 256, 64
BANDWIDTH_BYTES = 2 << 30  # several times the last-level cache of any current CPU


@contextlib.contextmanager
def prefilled(
    runner: ModelRunner, prefix: Sequence[int], capacity: int, is_long: bool = False
) -> Iterator[list[int]]:
    """Blocks with room for `capacity` tokens, holding `prefix`. Passes can start after it again and again."""
    blocks: list[int] = []
    runner.cache.reuse(blocks, Prefix(text=Text(id(blocks), prefix, stops=[len(prefix)])))
    runner.cache.resize(blocks, capacity)
    try:
        for start in range(0, len(prefix), PREFILL_ROWS):
            fed = prefix[start : start + PREFILL_ROWS]
            runner.logits([Feed(fed, start, blocks, scored=0, is_long=is_long)])
            runner.cache.advance(blocks, start + len(fed), Branches())
        yield blocks
    finally:
        runner.cache.resize(blocks, 0)
        runner.cache.forget(id(blocks))


def forced_logits(runner: ModelRunner, tokens: Sequence[int], first: int) -> Iterator[tuple[range, Tensor]]:
    """Runs of positions from `first` on, each with the logits for its tokens and one more row after them.

    That row is generation's only in the last run, which may have no other.
    """
    first_long = runner.long_rope.short_length + 1
    if first < first_long:
        yield from _forced(runner, tokens[:first_long], first, is_long=False)
    if len(tokens) >= first_long:
        yield from _forced(runner, tokens, max(first, first_long), is_long=True)


def _forced(
    runner: ModelRunner, tokens: Sequence[int], first: int, is_long: bool
) -> Iterator[tuple[range, Tensor]]:
    with prefilled(runner, tokens[: first - 1], len(tokens), is_long) as blocks:
        for start in range(first, len(tokens), SCORED_ROWS) or [first]:
            positions = range(start, min(start + SCORED_ROWS, len(tokens)))
            fed = tokens[start - 1 : positions.stop]
            runner.cache.advance(blocks, start - 1, Branches())
            yield positions, runner.logits([Feed(fed, start - 1, blocks, scored=len(fed), is_long=is_long)])


class PassCosts(NamedTuple):
    seconds: dict[int, float]  # of a pass that scores every row, by row count
    bandwidth: float  # bytes a second that the ops' threads read from main memory


def measure_passes(
    runner: ModelRunner, row_counts: Sequence[int] = ROW_COUNTS, repeats: int = 9
) -> PassCosts:
    """Medians. The row counts and a plain read of memory take turns, so drift touches them alike."""
    ops, counts = runner.ops, [count for count in row_counts if count <= runner.context]
    context = min(COST_CONTEXT, runner.context - max(counts))
    vocabulary = runner.model.config.vocab_size
    tokens = np.random.default_rng(0).integers(vocabulary, size=context + max(counts)).tolist()
    size = min(BANDWIDTH_BYTES, free_memory() // 2, ops.free_memory() // 2) // 256 * 256
    memory = reserve_memory(size).view(np.int32).reshape(-1, 64)
    memory.fill(1)  # pages that were never written all map to one page of zeros, which stays in the cache

    def timed(work: Callable[[Any], object], argument: object) -> float:
        ops.wait()
        started = time.perf_counter()
        work(argument)
        ops.wait()
        return time.perf_counter() - started

    buffer, rounds = ops.tensor(memory), []
    with prefilled(runner, tokens[:context], len(tokens)) as blocks:
        feeds = [Feed(tokens[context : context + count], context, blocks, scored=count) for count in counts]
        for _ in range(repeats + 1):
            rounds.append([timed(ops.read_memory, buffer), *(timed(runner.logits, [feed]) for feed in feeds)])
    reading, *passes = map(statistics.median, zip(*rounds[1:], strict=True))
    return PassCosts(dict(zip(counts, passes, strict=True)), size / reading)
