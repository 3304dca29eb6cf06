import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest

from predictor.ops.loading import load_ops
from tests.ops.operands import assert_same_bits, linear, normal, packed


@pytest.fixture
def check():
    """Runs a product on some threads, and compares it with one thread's."""
    matrix, x = packed(load_ops(1), normal(0, 512, 256), "int8"), normal(1, 9, 256)
    expected = linear(load_ops(1), x, matrix)
    return lambda threads: assert_same_bits(linear(load_ops(threads), x, matrix), expected)


def test_python_threads_may_call_at_once_with_any_team_sizes(check):
    with ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(check, [2] * 100 + [1, 2, 3, 8] * 15))) == 160


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_starts_its_own_workers(check):
    check(2)
    child = multiprocessing.get_context("fork").Process(target=lambda: [check(2), check(3)])
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
    check(2)
