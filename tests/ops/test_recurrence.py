from benchmarks.cuda.check_recurrence import check_drafting_without_a_wait, require_recurrence
from predictor.ops.loading import load_ops


def test_random_trees_and_schedules_agree_with_numpy_and_with_single_passes_to_the_bit(kernels):
    for seed in range(25):
        require_recurrence(load_ops(1 + seed % 2, kernels), seed)


def test_heads_of_the_published_size_do_too(ops):
    require_recurrence(ops, 0, sizes=(2, 128, 6, 128), passes=3)


def test_their_twin_agrees_with_numpy(twin):
    for seed in range(5):
        require_recurrence(twin, seed)


def test_top_and_lookup_agree_with_numpy(ops, twin):
    for each in (ops, twin):
        check_drafting_without_a_wait(each)
    check_drafting_without_a_wait(ops, [(250_000, 2)])
