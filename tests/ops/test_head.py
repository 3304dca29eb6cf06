import numpy as np
import pytest

from predictor.drafters.head.network import HeadNetwork
from predictor.ops.loading import load_ops
from tests.heads import hidden_states
from tests.ops.operands import normal, packed

TOKENS, HIDDEN, DEPTHS, WIDTH, BLOCK = 100, 40, 2, 64, 3
LAST = [0, 99, 7, 7, 50]


def head_on(ops, listed=45, layers=2):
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
    return HeadNetwork(arrays, packed(ops, normal(20, TOKENS, HIDDEN), "bfloat16"), ops)


def places_of(count):
    """The token before a place may be one that the head does not list."""
    return [(row, position, (98, 0, 1)[position]) for row in range(count) for position in range(BLOCK)]


def run(ops, head, requests=slice(None)):
    hidden = hidden_states(ops, 9 * normal(30, len(LAST), DEPTHS, HIDDEN)[requests])
    states = head.states([hidden], LAST[requests])
    return states, head.guesses(states, places_of(len(hidden.rows)))


@pytest.mark.parametrize(("listed", "layers"), [(45, 2), (3, 1)])
def test_the_programs_match_their_twin(ops, twin, listed, layers):
    (states, guesses), plain = run(ops, head_on(ops, listed, layers)), head_on(twin, listed, layers)
    np.testing.assert_allclose(states.numpy(), run(twin, plain)[0].numpy(), atol=0.03)  # 8 bits round apart
    expected = plain.guesses(states, places_of(len(LAST)))
    np.testing.assert_array_equal(guesses[..., :2], expected[..., :2])
    np.testing.assert_allclose(guesses[..., 2], expected[..., 2], atol=1e-3)


def test_a_request_gets_the_same_bits_in_any_company(ops, kernels):
    states, guesses = run(ops, head_on(ops))
    threaded = load_ops(3, kernels)
    own_states, own_guesses = run(threaded, head_on(threaded), slice(1, 2))
    np.testing.assert_array_equal(own_states.numpy(), states.numpy()[1:2])
    np.testing.assert_array_equal(own_guesses, guesses[BLOCK : 2 * BLOCK])


def test_states_of_several_passes_give_the_same_bits(ops):
    head, hidden = head_on(ops), 9 * normal(30, len(LAST), DEPTHS, HIDDEN)
    apart = [hidden_states(ops, hidden[: row + 1]).part(row, 1) for row in range(len(LAST))]
    np.testing.assert_array_equal(head.states(apart, LAST).numpy(), run(ops, head)[0].numpy())


def test_states_that_are_not_numbers_give_no_guess(ops):
    head = head_on(ops)
    states = head.states([hidden_states(ops, np.full((1, DEPTHS, HIDDEN), np.nan, np.float32))], [0])
    assert (head.guesses(states, [(0, 0, 0)])[..., 0] == -1).all()


@pytest.mark.parametrize(
    ("depths", "tokens", "row"),
    [
        (DEPTHS + 1, [0], 0),
        (DEPTHS, [0, 0], 0),
        (DEPTHS, [TOKENS], 0),
        (DEPTHS, [-1], 0),
        (DEPTHS, [0], 1),
        (DEPTHS, [0], -1),
    ],
)
def test_wrong_shapes_and_indices_raise(depths, tokens, row):
    ops = load_ops(1)
    head = head_on(ops)
    with pytest.raises((OSError, RuntimeError), match=r"wrong shape|out of range"):
        head.guesses(head.states([hidden_states(ops, normal(0, 1, depths, HIDDEN))], tokens), [(row, 0, 0)])
