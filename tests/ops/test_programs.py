import numpy as np

from benchmarks.cuda.check_attention import check_attention_with_a_cap_and_two_ropes
from benchmarks.cuda.check_programs import require_agreement
from predictor.ops.program import Call, Input, Linear, Program, Take, Value
from tests.ops.operands import normal, packed


def test_random_programs_agree_with_numpy(ops):
    for seed in range(100):
        require_agreement(ops, seed, "float32", 1e-4)


def test_their_twin_does_too(twin):
    for seed in range(30):
        require_agreement(twin, seed, "float32", 1e-4)


def test_attention_with_a_cap_and_two_ropes_agrees_with_numpy(ops, twin):
    for each in (ops, twin):
        check_attention_with_a_cap_and_two_ropes(each)


def test_what_follows_an_empty_list_of_rows_is_not_run(ops, twin):
    x, weights = normal(0, 3, 8), normal(1, 8, 8)
    for each in (ops, twin):
        matrix = packed(each, weights, "float32")
        steps = [
            Input(8, 0),
            Linear(8, Value(0, 8), matrix),
            Take(8, Value(1, 8), 0),
            Linear(8, Value(2, 8), matrix),
        ]
        _, tapped = each.run(Program(steps, Value(3, 8), Value(1, 8)), Call([[]], [each.tensor(x)]))
        np.testing.assert_allclose(tapped.numpy(), x @ weights.T, atol=1e-5)
