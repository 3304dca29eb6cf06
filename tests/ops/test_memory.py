"""Scratch memory is bounded. An op that runs out of memory fails with one line, and the next one works."""

import mmap
import multiprocessing
import resource
from pathlib import Path

import numpy as np
import pytest

from benchmarks.programs import run_attention
from predictor.errors import PredictorError
from predictor.ops.loading import load_ops
from predictor.ops.operands import CacheShape
from predictor.state.batch import Feed, flatten
from tests.fuzzing import peak_memory, restart_peak_memory
from tests.ops.operands import NEUTRAL, assert_same_bits, linear, normal, packed, sample

ROOM = 64 << 20


def sample_wide_rows(ops):
    """Every thread that takes a row needs scratch memory of its own."""
    logits = np.zeros((8, ROOM // 2), np.float32)
    return lambda: sample(ops, logits, [NEUTRAL] * len(logits))


def multiply_into_a_large_result(ops):
    """The result is Paddle's allocation."""
    matrix, x = packed(ops, normal(0, 4096, 32), "float32"), normal(1, ROOM // 1024, 32)
    return lambda: linear(ops, x, matrix)


def run_short_of_memory(prepare, threads):
    ops = load_ops(threads)
    too_large = prepare(ops)
    expected = sample(ops, normal(0, 8, 100), [NEUTRAL] * 8)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
    resource.setrlimit(resource.RLIMIT_AS, (used + ROOM, used + ROOM))
    for _ in range(20):
        with pytest.raises(PredictorError, match=r"^the host is out of memory; lower [^\n]*$"):
            too_large()
        np.testing.assert_array_equal(sample(ops, normal(0, 8, 100), [NEUTRAL] * 8), expected)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    ("prepare", "threads"), [(sample_wide_rows, 1), (sample_wide_rows, 3), (multiply_into_a_large_result, 1)]
)
def test_running_out_of_memory_is_one_line(prepare, threads):
    load_ops(1)  # so that the child need not import Paddle
    child = multiprocessing.get_context("fork").Process(target=run_short_of_memory, args=(prepare, threads))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.parametrize(("rows", "most_threads"), [(15, 8), (97, 4)], ids=["few units", "many units"])
def test_the_scratch_of_attention_does_not_grow_as_threads_times_context(rows, most_threads):
    """Each tile of three rows has 12 MiB of partial sums. The blocks repeat, so the cache is small."""
    heads, size, context, results = 32, 2, 128 << 10, []
    for threads in (most_threads, 1):
        ops = load_ops(threads)
        cache = ops.new_cache(CacheShape(1, 1, size, 256, "float32"), 2)
        frequencies = ops.tensor(np.ones(1, np.float32))

        def attend(count, start, blocks, ops=ops, cache=cache, frequencies=frequencies):
            plan = flatten([Feed([0] * count, start, blocks)], ops).plan
            qkv = ops.tensor(normal(count, count, (heads + 2) * size))
            return run_attention(ops, qkv, frequencies, plan, cache, 0, heads, 0).numpy()

        attend(256, 0, [0])
        before = restart_peak_memory()
        results.append(attend(rows, context, [0] * (context // 256) + [1]))
        assert peak_memory() - before < 40 << 20
    assert_same_bits(*results)
