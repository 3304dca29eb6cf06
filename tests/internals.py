"""Every reach of the tests into private members."""

import ctypes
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


def block_bytes(predictor):
    return engine_of(predictor).runner.cache.block_bytes


def is_idle(predictor):
    """No request is left, and every block is free."""
    scheduler, cache = engine_of(predictor).scheduler, engine_of(predictor).runner.cache
    is_free = cache.free_blocks == cache.total_blocks and not cache.tables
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
