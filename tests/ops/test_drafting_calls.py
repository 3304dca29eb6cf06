"""However the drafting library is called, it raises or returns a tree."""

from random import Random
from types import SimpleNamespace

import numpy as np
import pytest

from predictor import GenerationSettings, Request
from predictor.drafters.guessing.guesser import GUESSES, Guesser, Memory, new_calibration
from predictor.state.draft import NO_DRAFT, Draft
from tests.ops.valid_calls import SEEDS

TOP_COUNT = 3


def new_guesser(memory, prompt=(1, 2, 1), references=()):
    request = Request(list(prompt), len(prompt), GenerationSettings(), 0, references)
    return Guesser(request, memory, new_calibration())


def step_of(tokens, draft, entries, top_count=TOP_COUNT):
    rows = SimpleNamespace(entries=np.array(entries, np.float64), top_count=top_count)
    return SimpleNamespace(tokens=tokens, draft=draft, rows=rows)


@pytest.mark.parametrize("alphabet", [1, 4, 300])
def test_any_sequence_of_calls_gives_trees_of_known_tokens(alphabet):
    known, drafted = [2**31 - 1, *range(alphabet - 1)], set()
    for seed in SEEDS:
        random = Random(seed)

        def text(most, random=random):
            return random.choices(known, k=random.randint(0, most))

        def row(random=random):
            logprobs = [0, -0.1, -3, -np.inf, *[np.nan] * (random.random() < 0.01)]
            return [
                (random.choice([-1, *known]), random.random(), random.choice(logprobs))
                for _ in range(1 + TOP_COUNT)
            ]

        memory = Memory(random.choice([2, 64]), random.choice([8, 9, 200]))
        for _ in range(3):
            guesser = new_guesser(
                memory, [known[0], *text(50)], [text(200) for _ in range(random.choice([0, 1, 2, 20]))]
            )
            for _ in range(random.randrange(6)):
                limit, is_chain = random.choice([0, 1, 12]), random.random() < 0.3
                place = random.choice(guesser.grow(limit, 0, 0, is_chain).places)
                guesser.inform(place, "draft_model", np.array(row()), TOP_COUNT, random.random() < 0.5)
                draft = guesser.grow(limit, 0, 0, is_chain).draft
                assert len(draft) <= limit
                assert draft.is_chain or not is_chain
                drafted |= {*draft.tokens}
                emitted = [*draft.tokens[: random.randrange(3)], *text(6)]
                guesser.observe(step_of(emitted, draft, [row() for _ in range(1 + len(draft))]))
            guesser.remember_answer()
            memory.restore(*memory.export())
    assert drafted
    assert drafted <= {0, *known}  # 0 stands in for an unused entry


def test_a_count_at_its_limit_does_not_wrap():
    memory, records = Memory(64, 8), np.zeros(1, GUESSES)
    records["key"], records["uses"] = 1, 2**32 - 1  # the empty context's key
    memory.restore(np.zeros(0, np.int32), records)
    new_guesser(memory).observe(step_of([1], NO_DRAFT, np.zeros((1, 1 + TOP_COUNT, 3))))
    assert memory.export()[1]["uses"].max() == 2**20


ROW = np.zeros((1 + TOP_COUNT, 3))
BAD_CALLS = {
    "no entries": lambda guesser: Memory(0, 100),
    "entries that are no power of two": lambda guesser: Memory(3, 100),
    "no room for answers": lambda guesser: Memory(4, 0),
    "a negative limit": lambda guesser: guesser.grow(-1, 0, 0, False),
    "a missing node": lambda guesser: guesser.inform(5, "draft_model", ROW, TOP_COUNT, False),
    "a negative node": lambda guesser: guesser.inform(-1, "draft_model", ROW, TOP_COUNT, False),
    "a short row to inform": lambda guesser: guesser.inform(0, "draft_model", ROW, TOP_COUNT + 1, False),
    "a short row to observe": lambda guesser: guesser.observe(step_of([1], NO_DRAFT, [ROW], TOP_COUNT + 1)),
    "too few rows": lambda guesser: guesser.observe(step_of([1], Draft([1]), [ROW])),
}


@pytest.mark.parametrize("fault", BAD_CALLS)
def test_a_bad_call_raises_and_the_next_one_works(fault):
    guesser = new_guesser(Memory(64, 8))
    with pytest.raises(ValueError, match=r"\w"):
        BAD_CALLS[fault](guesser)
    assert guesser.grow(1, 0, 0, True).draft.tokens == (2,)
