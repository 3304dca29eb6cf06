"""`cost` on made-up machines: a function gives the seconds of a pass by its rows."""

import random

import pytest

from predictor import Draft, Pass
from predictor.policies.cost import Cost

MACHINES = {
    "flat": lambda rows: 0.02,
    "gentle": lambda rows: 0.02 + 0.0005 * rows,
    "steep": lambda rows: 0.02 + 0.006 * rows,
    "proportional": lambda rows: 0.02 * rows,
    "stepped": lambda rows: 0.02 * (1 if rows <= 8 else 2 if rows <= 16 else 3),
}
LENGTH = 24


def chain(confidence, length=LENGTH):
    return Draft(range(length), confidences=None if confidence is None else [confidence] * length)


def run(policy, machine, right, *, requests=1, steps=400, is_told=True, noise=0.08):
    """Each guess is right with chance `right`. Returns the mean draft size and rate in the second half."""
    rng, sizes, rates = random.Random(0), [], []
    for _ in range(steps):
        counts = policy.size_batch([chain(right if is_told else None)] * requests, requests, 0.0)
        rows = requests + sum(counts)
        tokens = sum(1 + next((i for i in range(n) if rng.random() >= right), n) for n in counts)
        stall = 5 if rng.random() < 0.02 else 1
        seconds = machine(rows) * rng.lognormvariate(0, noise) * stall
        policy.observe(Pass(requests=requests, rows=rows, seconds=seconds, drafting_seconds=0, tokens=tokens))
        sizes.append(sum(counts) / requests)
        rates.append(sum(expected_tokens(right, n) for n in counts) / machine(rows))
    half = steps // 2
    return sum(sizes[half:]) / half, sum(rates[half:]) / half


def expected_tokens(right, count):
    return sum(right**depth for depth in range(count + 1))


def best_rate(machine, right, requests=1):
    return max(requests * expected_tokens(right, n) / machine(requests * (1 + n)) for n in range(LENGTH + 1))


@pytest.mark.no_cover
@pytest.mark.parametrize("requests", [1, 4])
@pytest.mark.parametrize("right", [0.3, 0.6, 0.9])
@pytest.mark.parametrize("name", MACHINES)
def test_it_comes_near_the_best_rate(name, right, requests):
    _, rate = run(Cost(), MACHINES[name], right, requests=requests)
    assert rate > 0.85 * best_rate(MACHINES[name], right, requests)


@pytest.mark.parametrize("requests", [1, 8])
@pytest.mark.parametrize("right", [0.1, 0.5])
def test_nothing_is_verified_when_rows_are_dear(right, requests):
    size, rate = run(Cost(), MACHINES["proportional"], right, requests=requests)
    assert size < 0.1
    assert rate > 0.97 / 0.02


def test_it_follows_a_machine_that_changes():
    policy = Cost()
    for name in ("proportional", "flat", "proportional"):
        _, rate = run(policy, MACHINES[name], 0.6, steps=3000)
        assert rate > 0.9 * best_rate(MACHINES[name], 0.6)


def test_a_fuller_batch_gets_shorter_drafts():
    alone, crowded = (run(Cost(), MACHINES["gentle"], 0.7, requests=n)[0] for n in (1, 32))
    assert alone > 2 * crowded > 0


def test_rows_go_to_the_likeliest_nodes_of_the_whole_batch():
    policy = Cost()
    run(policy, MACHINES["steep"], 0.7, requests=3)
    poor, good, middling = policy.size_batch([chain(0.05), chain(0.95), chain(0.7)], 3, 0.0)
    assert good > middling > poor == 0


def test_the_drafters_time_is_counted():
    policy = Cost()
    run(policy, MACHINES["steep"], 0.7)
    # A slow drafter is better called seldom, so more of what it made is verified.
    assert policy.size_batch([chain(0.7)], 1, 0.2) > policy.size_batch([chain(0.7)], 1, 0.0)
    for _ in range(200):
        policy.observe(Pass(requests=1, rows=2, seconds=0.03, drafting_seconds=0.07, tokens=2))
    assert policy.terms(False).token_rate == pytest.approx(20, rel=0.01)


def test_it_backs_off_from_a_drafter_without_confidences_and_comes_back():
    policy, machine = Cost(), MACHINES["steep"]
    for right, share in [(0, 0.97), (0.9, 0.9), (0, 0.97)]:
        _, rate = run(policy, machine, right, is_told=False, steps=600)
        assert rate > share * best_rate(machine, right)


def test_what_an_isolated_request_gets_never_varies():
    policy, drafts = Cost(), [chain(confidence) for confidence in (None, 0.01, 0.5, 0.99)]
    before = [policy.size(draft) for draft in drafts], policy.terms(True)
    assert 0 == before[0][1] < before[0][2] < before[0][3]
    run(policy, MACHINES["proportional"], 0, is_told=False)
    assert ([policy.size(draft) for draft in drafts], policy.terms(True)) == before
