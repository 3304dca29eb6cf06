"""Runs given tokens through a model, outside the step loop."""

import contextlib
import statistics
import time
from collections.abc import Iterator, Sequence

import numpy as np

from predictor.ops.interface import Ops, Tensor
from predictor.ops.machine import free_memory, reserve_memory
from predictor.runtime.runner import ModelRunner
from predictor.state.batch import Feed

ROW_COUNTS = (1, 2, 4, 8, 16)
COST_CONTEXT = 128
PREFILL_ROWS, SCORED_ROWS = 256, 64
BANDWIDTH_BYTES = 2 << 30  # several times the last-level cache of any current CPU


@contextlib.contextmanager
def _prefilled(runner: ModelRunner, prefix: Sequence[int], capacity: int) -> Iterator[list[int]]:
    """Blocks with room for `capacity` tokens, holding `prefix`."""
    blocks: list[int] = []
    runner.cache.resize(blocks, capacity)
    try:
        for start in range(0, len(prefix), PREFILL_ROWS):
            runner.logits([Feed(prefix[start : start + PREFILL_ROWS], start, blocks, scored=0)])
        yield blocks
    finally:
        runner.cache.resize(blocks, 0)


def forced_logits(runner: ModelRunner, tokens: Sequence[int], first: int) -> Iterator[tuple[range, Tensor]]:
    """Runs of positions from `first` on, each with the logits for its tokens and one more row after them."""
    with _prefilled(runner, tokens[: first - 1], len(tokens)) as blocks:
        for start in range(first, len(tokens), SCORED_ROWS):
            positions = range(start, min(start + SCORED_ROWS, len(tokens)))
            fed = tokens[start - 1 : positions.stop]
            yield positions, runner.logits([Feed(fed, start - 1, blocks, scored=len(fed))])


def pass_seconds(
    runner: ModelRunner, row_counts: Sequence[int] = ROW_COUNTS, repeats: int = 9
) -> dict[int, float]:
    """The median time of a pass that scores every row. Counts take turns, so drift touches them alike."""
    counts = [count for count in row_counts if count <= runner.context]
    context = min(COST_CONTEXT, runner.context - max(counts))
    vocabulary = runner.model.config.vocab_size
    tokens = np.random.default_rng(0).integers(vocabulary, size=context + max(counts)).tolist()
    times: dict[int, list[float]] = {count: [] for count in counts}
    with _prefilled(runner, tokens[:context], len(tokens)) as blocks:
        for count in counts * (repeats + 1):
            feed = Feed(tokens[context : context + count], context, blocks, scored=count)
            runner.ops.wait()
            started = time.perf_counter()
            runner.logits([feed])
            runner.ops.wait()
            times[count].append(time.perf_counter() - started)
    return {count: statistics.median(seconds[1:]) for count, seconds in times.items()}


def read_bandwidth(ops: Ops, repeats: int = 7) -> float:
    """Bytes a second that the ops' threads read from main memory, at best."""
    size = min(BANDWIDTH_BYTES, free_memory() // 2, ops.free_memory() // 2) // 256 * 256
    memory = reserve_memory(size).view(np.int32).reshape(-1, 64)
    memory.fill(1)  # pages that were never written all map to one page of zeros, which stays in the cache
    buffer, times = ops.tensor(memory), []
    for _ in range(repeats):
        started = time.perf_counter()
        ops.read_memory(buffer)
        times.append(time.perf_counter() - started)
    return size / min(times)
