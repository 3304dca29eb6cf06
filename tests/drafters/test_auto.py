"""What `auto` guesses. Most tests play the target themselves, with a text that it is to emit."""

import random

import numpy as np
import pytest

from predictor import GenerationSettings, Order, Request, Step, Terms
from predictor.drafters.auto import Auto
from predictor.drafters.guessing.guesser import Guesser, Memory, new_calibration
from predictor.runtime.row import Rows
from predictor.state.draft import NO_DRAFT, ROOT
from tests.internals import record_passes, simulate_time
from tests.scripted import answers, load


def distinct(count, first=0):
    return list(range(first, first + count))


def new_auto():
    return Auto(16, (), remembers=True, file=None)


def start(auto, prompt, references=()):
    request = Request(list(prompt), len(prompt), GenerationSettings(temperature=0), 0, references)
    auto.start(request, False)
    return request


def step_of(tokens, draft=NO_DRAFT, path=(), runner_up=None):
    """Each row on the path is sure of the emitted token, or split between it and `runner_up`."""
    entries = np.tile([-1.0, 0, -np.inf], (1 + len(draft), 3, 1))
    for node, token in zip([ROOT, *path], tokens, strict=False):
        entries[node + 1, :2] = (token, 1, 0 if runner_up is None else -0.7)
        if runner_up is not None:
            entries[node + 1, 2] = (runner_up, 0, -0.7)
    return Step(
        draft=draft, path=path, tokens=tokens, rows=Rows(entries, 2, 0, range(len(entries)), None, None, 0)
    )


def emit(auto, request, tokens, **options):
    """One token a step, with nothing drafted."""
    for token in tokens:
        request.tokens.append(token)
        auto.observe(request, step_of([token], **options))


def propose(auto, request, least_chance=0.0, takes_trees=True):
    terms = Terms(least_chance=least_chance)
    return auto.propose_batch([Order(request=request, limit=16, takes_trees=takes_trees, terms=terms)])[0]


def steps_for(answer, references):
    auto = new_auto()
    request = start(auto, [9000], references)
    emit(auto, request, answer[:1])
    steps = 0
    while rest := answer[request.output_length :]:
        draft, path, node = propose(auto, request), [], ROOT
        while len(path) < len(rest) - 1 and (node := draft.child(node, rest[len(path)])) is not None:
            path.append(node)
        request.tokens += rest[: len(path) + 1]
        auto.observe(request, step_of(rest[: len(path) + 1], draft, path))
        steps += 1
    return steps


def best_guess(prompt):
    auto = new_auto()
    return propose(auto, start(auto, prompt)).tokens[0]


@pytest.mark.parametrize(("short", "long"), [(0, 1), (1, 3), (2, 6), (5, 16), (8, 30), (8, 200)])
def test_a_longer_match_beats_a_later_one(short, long):
    end = distinct(long)
    assert best_guess([900, *end, 500, 901, *end[long - short :], 501, 902, *end]) == 500


def test_count_and_then_recency_decide_between_matches_of_one_length():
    def prompt(followers):
        gaps = [distinct(20, 1000 + 20 * index) for index in range(len(followers))]
        return [t for gap, token in zip(gaps, followers, strict=True) for t in (1, 2, token, *gap)] + [1, 2]

    assert best_guess(prompt([7, 7, 7, 8])) == 7
    assert best_guess(prompt([8, 8, 8, 7])) == 8
    assert best_guess(prompt([7, 8])) == 8
    assert best_guess(prompt([8, 7])) == 7


@pytest.mark.parametrize(
    ("first", "source"), [(100, "prompt"), (200, "reference"), (300, "output"), (400, "earlier_answers")]
)
def test_each_source_is_copied_from_and_named(first, source):
    auto = new_auto()
    earlier = start(auto, [900])
    emit(auto, earlier, distinct(20, 400))
    auto.release(earlier)
    request = start(auto, distinct(20, 100), [distinct(20, 200)])
    emit(auto, request, [901, *distinct(20, 300), 902, *distinct(8, first)])
    draft = propose(auto, request, takes_trees=False)
    assert draft.is_chain
    assert (list(draft.tokens[:5]), set(draft.sources[:5])) == (distinct(5, first + 8), {source})


def test_the_sources_share_one_tree_with_the_best_node_first():
    auto = new_auto()
    draft = propose(auto, start(auto, [901, 1, 2, 3, 10, 902, 1, 2, 3], [[903, 1, 2, 3, 11]]))
    assert [draft.sources[draft.child(ROOT, token)] for token in (10, 11)] == ["prompt", "reference"]
    assert draft.chances(0) == pytest.approx(sorted(draft.chances(0), reverse=True))


def test_a_top_guess_is_remembered_though_it_was_never_emitted():
    auto = new_auto()
    request = start(auto, [900, 1])
    emit(auto, request, [2], runner_up=77)
    draft = propose(auto, start(auto, [900, 1]))
    assert draft.sources[draft.child(ROOT, 77)] == "target_guesses"


def test_confidence_follows_what_is_emitted_while_nothing_is_drafted():
    auto, rng = new_auto(), random.Random(0)

    def confidence(after):
        """Trains on pairs whose second token repeats as `after` says, then asks about a new pair."""
        request = start(auto, [0])
        for first in rng.sample(range(1, 50_000), 300):
            emit(auto, request, [first, first + 50_000, rng.randrange(10**5, 10**6), first, after(first)])
        emit(auto, request, [10**6, 10**6 + 1, 10**6 + 2, 10**6])
        draft = propose(auto, request, least_chance=0.2)
        return draft.confidences[0] if draft else 0

    assert confidence(lambda first: first + 10**7) == 0
    assert confidence(lambda first: first + 50_000) > 0.5


BLOCK = distinct(40, 500)  # longer than any context that is compared
PARTS = [distinct(30, 100 * index) for index in range(4)]
REFERENCE = [*PARTS[0], *BLOCK, *PARTS[1], *BLOCK, *PARTS[2], *BLOCK, *PARTS[3]]


EDITS = [(0, 1), (0, 6), (1, 0), (9, 0), (2, 2)]


def edit(at, removed, added):
    return [*REFERENCE[:at], *distinct(added, 7000), *REFERENCE[at + removed :]]


@pytest.mark.parametrize("part", range(3))
@pytest.mark.parametrize("offset", [15, 33], ids=["before a block", "in a block"])
@pytest.mark.parametrize(("removed", "added"), EDITS)
def test_copying_resumes_in_the_right_one_of_several_like_blocks(part, offset, removed, added):
    answer = edit(70 * part + offset, removed, added)[70 * part :][:85]
    auto = new_auto()
    request = start(auto, [9000], [REFERENCE])
    emit(auto, request, answer[: offset + added + 3])
    for token in answer[request.output_length :]:
        assert propose(auto, request).tokens[0] == token
        emit(auto, request, [token])


@pytest.mark.parametrize("at", [15, 103])
@pytest.mark.parametrize(("removed", "added"), EDITS)
def test_an_edit_costs_only_a_few_steps(at, removed, added):
    unedited = steps_for(REFERENCE, [REFERENCE])
    assert unedited < len(REFERENCE) / 8
    assert steps_for(edit(at, removed, added), [REFERENCE]) <= unedited + added + 5


@pytest.mark.parametrize("alphabet", [1, 50, 50_000])
def test_a_long_text_is_matched_at_its_start(alphabet):
    filler = random.Random(0).choices(range(100, 100 + alphabet), k=50_000)
    assert best_guess([*distinct(9), *filler, *distinct(8)]) == 8


def test_the_memory_is_bounded_and_keeps_the_newest():
    memory, rng = Memory(entries=64, answer_tokens=100), random.Random(0)
    for length in [*rng.choices(range(1, 60), k=30), 500, 20]:
        guesser = Guesser(Request([0], 1, GenerationSettings(), 0), memory, new_calibration())
        answer = rng.choices(range(1000), k=length)
        for token in answer:
            guesser.observe(step_of([token]))
        guesser.remember_answer()
        kept, records = memory.export()
        assert kept[:-1].tolist()[-min(length, 20) :] == answer[-20:]
    assert len(kept) <= 100
    assert 32 < len(records) <= 64


@pytest.mark.parametrize("memory", [None, "none"])
def test_the_memory_helps_a_second_request_unless_it_is_off(tiny_model, memory):
    options = {"speculate_draft_policy": "fixed", "temperature": 0, "ignore_eos": True, "max_length": 40}
    predictor = load(tiny_model, "auto", draft_memory=memory, **options)
    (first,), (second,) = predictor.generate(["abc"]), predictor.generate(["abc"])
    assert answers([first]) == answers([second])
    assert (second.stats.steps < first.stats.steps / 2) == (memory is None)


def test_drafting_stops_on_noise_and_restarts_on_repeats(tiny_model, monkeypatch):
    predictor = load(tiny_model, "auto", ignore_eos=True, max_length=200, top_p=1, temperature=2)
    clock = simulate_time(predictor, monkeypatch, lambda rows: 0.02 + 0.004 * rows)
    predictor.generate(["a"], seed=0)
    before, passes = clock.now, record_passes(predictor)
    predictor.generate(["b"], seed=1)
    assert clock.now - before < 200 * 0.024 / 0.97
    assert sum(bool(feed.draft) for (feed,) in passes) < 30
    (repeated,) = predictor.generate(["b"], seed=1)
    assert repeated.stats.steps < 100
