import numpy as np
import pytest

from benchmarks.cuda.check_experts import Mixture
from benchmarks.cuda.check_products import fitted
from predictor.ops.loading import load_ops
from tests.ops.operands import assert_same_bits, normal, rounds_to_bfloat16


@pytest.mark.parametrize("seed", range(4))
def test_experts_and_their_twin_agree_with_numpy(ops, twin, seed):
    x, logits = normal(1, 23, 70), normal(2, 23, 7)
    for each in (ops, twin):
        mixture = Mixture(each, seed, "float32", 7, 3, 70, 40, has_adapters=seed > 1)
        np.testing.assert_allclose(mixture.run(x, logits), mixture.reference(x, logits), atol=1e-4)


@pytest.mark.parametrize("format", ["bfloat16", "int8", "Q4_K"])
def test_a_row_of_experts_is_the_twins_and_the_same_bits_in_any_pass(ops, twin, kernels, format):
    sizes = (0, format, 5, 2, fitted(70, format), fitted(40, format))
    x, logits = normal(1, 60, sizes[4]), normal(2, 60, 5)
    whole = Mixture(ops, *sizes).run(x, logits)
    tolerance = 1e-4 if format == "bfloat16" and not rounds_to_bfloat16(ops, format) else 0.03
    np.testing.assert_allclose(whole, Mixture(twin, *sizes).run(x, logits), atol=tolerance)
    for threads, rows in [(1, slice(0, 1)), (2, slice(1, 4)), (3, slice(4, 21))]:
        assert_same_bits(Mixture(load_ops(threads, kernels), *sizes).run(x[rows], logits[rows]), whole[rows])


def test_a_damaged_route_reaches_its_own_row_and_no_other(ops):
    mixture, x, logits = Mixture(ops, 0, "float32", 5, 5, 16, 8), normal(1, 3, 16), normal(2, 3, 5)
    clean = mixture.run(x, logits)
    logits[1, 2] = np.nan
    damaged = mixture.run(x, logits)
    assert np.isnan(damaged[1]).all()
    assert_same_bits(damaged[::2], clean[::2])
