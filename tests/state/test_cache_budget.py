"""One budget, divided between the layers that keep every token and those that slide."""

import random

from predictor.ops.loading import load_ops
from predictor.ops.operands import CacheShape
from predictor.runtime.cache_budget import divide_memory
from predictor.state.window_group import window_blocks

GEMMA_3_4B = [CacheShape(29, 4, 256, 64, "float16", 1024), CacheShape(5, 4, 256, 64, "float16")]


def test_any_division_fits_the_budget_and_is_no_worse_than_an_even_one():
    ops, rng, divided = load_ops(1), random.Random(0), 0
    for _ in range(2000):
        windows = rng.sample([0, 1, 512, 1000, 4096, 10**6], rng.randint(1, 3))
        target = [CacheShape(rng.randint(1, 30), 1, 16, 64, "float16", window) for window in windows]
        draft = target[: rng.randrange(2)]
        each, context = sum(map(ops.block_bytes, target + draft)), rng.choice([8, 128, 2048])
        memory, sequences = int(each * 2 ** rng.uniform(0, 16)), rng.choice([1, 4, 64])
        blocks, own = divide_memory(ops, [target, draft], memory, sequences, context, 8)
        held = [own.get(shape, blocks) * ops.block_bytes(shape) for shape in target]
        assert sum(held) + blocks * sum(map(ops.block_bytes, draft)) <= memory
        assert min(memory // each, sequences * context) <= blocks <= sequences * context
        for shape, count in own.items():
            assert 0 < shape.window < context * 64
            assert window_blocks(shape) + 8 <= count <= blocks
        divided += bool(own)
    assert divided > 500


def test_windows_for_the_whole_batch_come_before_a_full_context_up_to_half_of_the_budget():
    ops, sliding = load_ops(1), GEMMA_3_4B[0]

    def divide(gibibytes, sequences):
        blocks, own = divide_memory(ops, [GEMMA_3_4B], gibibytes << 30, sequences, 2048, 8)
        return blocks * 64, (own[sliding] - 8) // window_blocks(sliding)

    assert divide(3, 1) == (131072, 3)
    assert divide(2, 4) == (72192, 4)
    assert divide(2, 64) == (51008, 6)
    assert divide(8, 32) == (178880, 32)
