"""Every reach of the tests into private members."""

import ctypes
from types import SimpleNamespace

import numpy as np

from predictor.drafters.model.advisor import ModelAdvisor
from predictor.evaluation.internals import engine_of


def fill_with_nan(storage):
    for tensor in storage.data if isinstance(storage.data, list) else [storage.data]:
        ctypes.memset(tensor.data_ptr(), 0xFF, tensor.numpy().nbytes)
        assert np.isnan(tensor.numpy()).all()


def poison_cache(predictor):
    fill_with_nan(engine_of(predictor).runner.cache.storage)


def block_bytes(predictor):
    return engine_of(predictor).runner.block_bytes


def is_idle(predictor):
    """No request is left, and every block is free, in the draft model's cache too."""
    scheduler = engine_of(predictor).scheduler
    is_free = all(runner.cache.free_blocks == runner.cache.total_blocks for runner in _runners(predictor))
    return is_free and not scheduler.running and not scheduler.waiting


def _advisor(predictor):
    drafter = engine_of(predictor).speculation.drafter
    advisor = getattr(drafter, "_advisor", None)
    return advisor if isinstance(advisor, ModelAdvisor) else None


def _runners(predictor):
    """The target's, then any draft model's."""
    advisor = _advisor(predictor)
    return [engine_of(predictor).runner, *([advisor._runner] if advisor else [])]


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

    for index, runner in enumerate(_runners(predictor)):
        runner.logits = charged(index, runner.logits)
    for module in ("engine.loop", "engine.speculation", "drafters.model.advisor"):
        monkeypatch.setattr(f"predictor.{module}.time", clock)
    return clock


def record_passes(predictor):
    """A list that gains the feeds of each pass."""
    passes, runner = [], engine_of(predictor).runner
    logits = runner.logits
    runner.logits = lambda feeds, *rest, **more: passes.append(feeds) or logits(feeds, *rest, **more)
    return passes
