"""No step meets the noise of another, so a rule may look beyond where it cuts."""

from collections import Counter
from itertools import product

import pytest
from scipy import stats

from predictor import Drafter, Verdict, Verifier
from predictor.drafters.model.runner import PROPOSAL_STREAM
from predictor.verifiers.rejection import Rejection
from tests.scripted import load, load_drafting, write_markov_model
from tests.verifiers.block_verification import BlockVerification, MeetsItsNoiseAgain

DIE = {"a": 0.6, "b": 0.4}
SAMPLING = {"seed": 0, "temperature": 1, "top_p": 1, "batch_size": 64, "speculate_draft_policy": "fixed"}
COUNT = 500


class Stubborn(Drafter):
    def propose(self, request, limit):
        return list(b"aaa")


class Spy(Verifier):
    """Accepts nothing, so each position is met in several steps."""

    takes_random_drafts = True

    def __init__(self):
        self.seen = []

    def verify(self, draft, rows, request):
        self.seen += zip(draft.tokens, rows, strict=False)
        return Verdict([], rows[0].drawn)


class Confidences(Rejection):
    def verify(self, draft, rows, request):
        self.last = draft.confidences[0]
        return super().verify(draft, rows, request)


@pytest.fixture(scope="module")
def die(tmp_path_factory):
    return write_markov_model(tmp_path_factory.mktemp("die"), dict.fromkeys(DIE, DIE))


@pytest.mark.no_cover
@pytest.mark.parametrize(("verifier", "is_fair"), [(BlockVerification, True), (MeetsItsNoiseAgain, False)])
def test_block_verification_keeps_the_distribution(die, verifier, is_fair):
    results = load(die, Stubborn(), verifier, max_length=5, **SAMPLING).generate(["a"] * COUNT)
    counts, texts = Counter(result.text[1:3] for result in results), list(product(DIE, repeat=2))
    fit = stats.chisquare([counts[x + y] for x, y in texts], [COUNT * DIE[x] * DIE[y] for x, y in texts])
    assert (fit.pvalue > 0.001) == is_fair


def test_a_draft_model_is_graded_on_the_guesses_that_it_made(tiny_model):
    """A model that drafts for itself is always right, though a fresh draw would nearly always differ."""
    options = SAMPLING | {"temperature": 100, "max_length": 60, "ignore_eos": True}
    predictor = load_drafting(tiny_model, "draft_model", tiny_model, spy := Confidences(), **options)
    predictor.predict(["a"])
    assert spy.last > 0.4


def test_only_plain_decodings_noise_is_the_same_in_every_step(tiny_model):
    spy, everything = Spy(), (range(260), [1] * 260)
    options = SAMPLING | {"temperature": 100, "top_k": 0, "max_length": 16, "ignore_eos": True}
    load_drafting(tiny_model, "draft_model", tiny_model, spy, **options).predict(["a"])

    def distinct(noise):
        """The share of the rows that differ from all others at their position."""
        return len({(row.position, noise(token, row)) for token, row in spy.seen}) / len(spy.seen)

    assert distinct(lambda _, row: row.draw(*everything)) == distinct(lambda *_: 0) < 0.4
    assert distinct(lambda _, row: row.uniform()) == distinct(lambda _, row: row.uniform(0)) == 1
    assert distinct(lambda _, row: row.draw(*everything, 1)) > 0.9
    assert distinct(lambda guess, _: guess) > 0.9
    shared = [guess == row.draw(*everything, PROPOSAL_STREAM) for guess, row in spy.seen]
    assert sum(shared) < 0.1 * len(shared), "a verifier's stream is also the draft model's"
