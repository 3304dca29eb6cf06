"""Every reach of the tests into private members."""

import ctypes

import numpy as np


def fill_with_nan(storage):
    for tensor in storage.data if isinstance(storage.data, list) else [storage.data]:
        ctypes.memset(tensor.data_ptr(), 0xFF, tensor.numpy().nbytes)
        assert np.isnan(tensor.numpy()).all()


def poison_cache(predictor):
    fill_with_nan(predictor._engine.runner.cache.storage)


def block_bytes(predictor):
    return predictor._engine.runner.block_bytes


def is_idle(predictor):
    """No request is left, and every block is free."""
    cache, scheduler = predictor._engine.runner.cache, predictor._engine.scheduler
    return cache.free_blocks == cache.total_blocks and not scheduler.running and not scheduler.waiting


def record_passes(predictor):
    """A list that gains the feeds of each pass."""
    passes, runner = [], predictor._engine.runner
    logits = runner.logits
    runner.logits = lambda feeds, *rest, **more: passes.append(feeds) or logits(feeds, *rest, **more)
    return passes
