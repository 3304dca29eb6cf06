"""Every reach of the tests into private members."""

import ctypes
from functools import partial
from types import SimpleNamespace

import numpy as np

from predictor.drafters.draft_model import DraftModel
from predictor.evaluation.internals import engine_of


def fill_with_nan(storage):
    for tensor in storage.data if isinstance(storage.data, list) else [storage.data]:
        ctypes.memset(tensor.data_ptr(), 0xFF, tensor.numpy().nbytes)
        assert np.isnan(tensor.numpy().view(np.float16)).all()


def poison_cache(predictor):
    for group in engine_of(predictor).runner.cache.groups:
        fill_with_nan(group.storage)


def poison_windows(predictor):
    """From now on, a window's block is NaN at any pass that finds it released, and when it is taken anew."""
    runner = engine_of(predictor).runner
    logits = runner.logits

    def poison(group, frame):
        ctypes.memset(group.storage.data.data_ptr() + frame * group.block_bytes, 0xFF, group.block_bytes)

    def hold(group, block):
        is_new = not group.holds(block)
        type(group)._hold(group, block)
        if is_new:
            poison(group, group._frames[block])

    def run(feeds):
        for group in runner.cache.pooled:
            for frame in group._released:
                poison(group, frame)
        return logits(feeds)

    poison_cache(predictor)
    runner.logits = run
    for group in runner.cache.pooled:
        group._hold = partial(hold, group)


def loses_no_window_block(predictor):
    """Of an idle one: each is released, or else kept for one block that a prompt may find."""
    cache = engine_of(predictor).runner.cache
    return all(
        sorted([*group._released, *group._frames.values()]) == list(range(group.touched_blocks))
        and sorted(group._frames) == sorted([*group._likely, *group._unlikely])
        and all(block in cache.prefixes for block in group._frames)
        and not group._runs
        for group in cache.pooled
    )


def block_bytes(predictor):
    return engine_of(predictor).runner.cache.block_bytes


def is_idle(predictor):
    """No request is left, and every block is free."""
    scheduler, cache = engine_of(predictor).scheduler, engine_of(predictor).runner.cache
    is_free = all(own.free_blocks == own.total_blocks for own in (cache, *cache.pooled)) and not cache.tables
    return is_free and not scheduler.running and not scheduler.waiting


def runners(predictor):
    """The target's, then any draft model's."""
    drafter = engine_of(predictor).speculation.drafter
    sources = getattr(drafter, "sources", [drafter])
    return [
        engine_of(predictor).runner,
        *(one.model.runner for one in sources if isinstance(one, DraftModel)),
    ]


def simulate_time(predictor, monkeypatch, *costs):
    """Time passes only in a model: each cost gives the seconds for a row count, the target's first.

    Returns the clock, with the time `now` and each model's count of `passes`.
    """
    clock = SimpleNamespace(now=0.0, passes=[0] * len(costs), perf_counter=lambda: clock.now)

    def charged(index, logits):
        def run(feeds):
            clock.now += costs[index](sum(len(f.tokens) + len(f.draft) - f.stored_nodes for f in feeds))
            clock.passes[index] += 1
            return logits(feeds)

        return run

    for index, runner in enumerate(runners(predictor)):
        runner.logits = charged(index, runner.logits)
    for module in ("engine.timing", "engine.speculation", "drafters.model.runner"):
        monkeypatch.setattr(f"predictor.{module}.time", clock)
    return clock


def record_passes(predictor, of_draft_model=False):
    """A list that gains the feeds of each pass."""
    passes, runner = [], runners(predictor)[of_draft_model]
    logits = runner.logits
    runner.logits = lambda feeds, *rest, **more: passes.append(feeds) or logits(feeds, *rest, **more)
    return passes


def state_bytes(predictor):
    """Of a frame, and of an entry of the log."""
    return tuple(4 * size for size in engine_of(predictor).runner.model.state_shape)


def reserved_bytes(predictor):
    """All that the cache may grow to, if no group is pooled."""
    cache = engine_of(predictor).runner.cache
    states = sum(tensor.numpy().nbytes for group in cache.states for tensor in group._memory)
    return states + cache.total_blocks * cache.block_bytes


def poison_states(predictor):
    """From now on, a free frame or entry of the log is NaN at any pass."""

    def poisoned(group, logits):
        def run(feeds):
            for tensor, free in zip(
                group._memory, (group.frames._released, group._free_entries), strict=True
            ):
                size = 4 * tensor.shape[1]
                for row in free:
                    ctypes.memset(tensor.data_ptr() + row * size, 0xFF, size)
            return logits(feeds)

        return run

    for runner in runners(predictor):
        if runner.states:
            runner.logits = poisoned(runner.states, runner.logits)


def loses_no_state(predictor):
    """Of an idle one: each frame is released or a snapshot that nobody holds, and the log is empty."""
    return all(
        sorted([*group.frames._released, *group.frames._snapshots]) == list(range(group.frames.touched))
        and group.frames.free == group.frames.total
        and sorted(group._free_entries) == list(range(group._entries))
        for group in engine_of(predictor).runner.cache.states
    )
