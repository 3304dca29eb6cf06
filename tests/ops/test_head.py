import numpy as np
import pytest

from predictor.drafters.head.network import pack_head
from predictor.ops.head import FusedHead, Head, head_on
from predictor.ops.loading import load_ops
from tests.ops.operands import normal, packed

TOKENS, HIDDEN, DEPTHS, WIDTH, BLOCK = 100, 40, 2, 64, 3
LAST = [0, 99, 7, 7, 50]


def weights_on(ops, listed=45, layers=2):
    inputs = (DEPTHS + 1) * HIDDEN
    shapes = {
        "mean": (inputs,),
        "scale": (inputs,),
        "input": (WIDTH, inputs),
        "gate_up": (layers, 2, WIDTH, WIDTH),
        "down": (layers, WIDTH, WIDTH),
        "slots": (BLOCK, WIDTH, WIDTH),
        "slot_bias": (BLOCK, WIDTH),
        "bias_down": (listed + 1, 8),
        "bias_up": (WIDTH, 8),
        "output": (listed + 1, WIDTH),
    }
    arrays = {name: normal(seed, *shape) / 6 for seed, (name, shape) in enumerate(shapes.items())}
    arrays["output"][-1] *= 5  # so that the row for cut tokens is often the likeliest
    arrays["vocabulary"] = np.random.default_rng(0).permutation(TOKENS)[:listed].astype(np.int32)
    return pack_head(arrays, packed(ops, normal(20, TOKENS, HIDDEN), "bfloat16"), ops)


def run(head, listed=45, requests=slice(None)):
    blocks = head.blocks(9 * normal(30, len(LAST), DEPTHS, HIDDEN)[requests], LAST[requests])
    places = [n for row in range(len(blocks)) for n in (row, (listed, 0, 1)[row % BLOCK])]
    return np.array(blocks), head.guesses(blocks, places, 8)


@pytest.mark.parametrize(("listed", "layers"), [(45, 2), (3, 1)])
def test_the_ops_match_their_twin(ops, twin, listed, layers):
    head = head_on(ops, weights_on(ops, listed, layers))
    assert isinstance(head, FusedHead)
    blocks, guesses = run(head, listed)
    plain = Head(twin, weights_on(twin, listed, layers))
    np.testing.assert_allclose(blocks, run(plain, listed)[0], atol=0.03)  # 8-bit activations round apart
    places = [n for row in range(len(blocks)) for n in (row, (listed, 0, 1)[row % BLOCK])]
    expected = plain.guesses(blocks, places, 8)
    np.testing.assert_array_equal(guesses[..., :2], expected[..., :2])
    np.testing.assert_allclose(guesses[..., 2], expected[..., 2], atol=1e-3)


def test_a_request_gets_the_same_bits_in_any_company(ops, kernels):
    blocks, guesses = run(head_on(ops, weights_on(ops)))
    threaded = load_ops(3, kernels)
    own_blocks, own_guesses = run(head_on(threaded, weights_on(threaded)), requests=slice(1, 2))
    np.testing.assert_array_equal(own_blocks, blocks[BLOCK : 2 * BLOCK])
    np.testing.assert_array_equal(own_guesses, guesses[BLOCK : 2 * BLOCK])


def test_states_that_are_not_numbers_give_no_guess(ops):
    head = head_on(ops, weights_on(ops))
    blocks = head.blocks(np.full((1, DEPTHS, HIDDEN), np.nan, np.float32), [0])
    assert (head.guesses(blocks, [0, 0], 8)[..., 0] == -1).all()


@pytest.mark.parametrize(
    ("depths", "tokens", "places", "top_count"),
    [
        (DEPTHS + 1, [0], [0, 0], 8),
        (DEPTHS, [0, 0], [0, 0], 8),
        (DEPTHS, [TOKENS], [0, 0], 8),
        (DEPTHS, [-1], [0, 0], 8),
        (DEPTHS, [0], [BLOCK, 0], 8),
        (DEPTHS, [0], [0, 46], 8),
        (DEPTHS, [0], [-1, 0], 8),
        (DEPTHS, [0], [0], 8),
        (DEPTHS, [0], [0, 0], 0),
    ],
)
def test_wrong_shapes_and_indices_raise(depths, tokens, places, top_count):
    ops = load_ops(1)
    head = head_on(ops, weights_on(ops))
    with pytest.raises((OSError, RuntimeError), match=r"wrong shape|out of range|must be pairs"):
        head.guesses(head.blocks(normal(0, 1, depths, HIDDEN), tokens), places, top_count)
