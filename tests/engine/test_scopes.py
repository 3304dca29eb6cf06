"""One scope's text tells another nothing, through the prefix cache or the drafter's memory."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from predictor.predictor import pipeline_of
from predictor.state.prefix_index import PrefixIndex
from predictor.text.prompt import EncodedPrompt
from tests.scripted import load

SYSTEM, SECRET = "You guard the vault. " * 2, "my PIN is 291417, and that of my other card is 5550"


def run(predictor, messages, scope, **own):
    pipeline, boundaries = pipeline_of(predictor), []
    for message in messages[:-1]:
        boundaries.append(sum(boundaries[-1:]) + len(message))
    prompt = EncodedPrompt(list("".join(messages).encode("latin-1")), False, boundaries=tuple(boundaries))
    job = pipeline.job_from_tokens(prompt, pipeline.resolve(own).settings, (), 0, scope)
    pipeline.engine.add(job)
    while not job.has_ended:
        pipeline.engine.step()
    return job


@pytest.fixture
def predictor(tiny_model):
    shared = {"cache_prompt": True, "temperature": 0, "ignore_eos": True, "batch_size": 4}
    return load(tiny_model, "auto", speculate_draft_policy="fixed", **shared)


@pytest.mark.parametrize(
    ("owner", "guesser", "reused"), [(None, None, len(SYSTEM)), ("a", "b", 0), ("a", None, 0), (None, "b", 0)]
)
def test_a_nearly_right_guess_looks_like_a_wrong_one(tiny_model, owner, guesser, reused):
    for known in (10, 13, 22, len(SECRET) - 2):  # 22 ends a block
        for digit in (SECRET[known], "8"):
            predictor = load(tiny_model, cache_prompt=True, max_length=2)
            run(predictor, [SYSTEM, SECRET], owner)
            assert run(predictor, [SYSTEM, SECRET[:known] + digit + "?"], guesser).reused == reused


@pytest.mark.parametrize("known", [[], [SYSTEM]])
def test_the_count_that_anyone_can_read_shows_no_guess_at_a_message(tiny_model, known):
    for guess in (SECRET[:5], "wrong"):
        predictor = load(tiny_model, cache_prompt=True, max_length=1)
        for text in (*known, SYSTEM + guess):
            run(predictor, [text], None)
        assert run(predictor, [SYSTEM, SECRET], None).public_reuse == len("".join(known))


def test_a_scope_reuses_its_own_text_to_the_token(predictor):
    run(predictor, [SYSTEM, SECRET], "a")
    assert run(predictor, [SYSTEM, SECRET[:13] + "?"], "a").reused == len(SYSTEM) + 13


def test_without_a_scope_whole_prompts_and_answers_are_still_reused(predictor):
    letters = {"logit_bias": dict.fromkeys(b"abc", 100)}
    first, length = run(predictor, [SYSTEM, SECRET], None, **letters), len(SYSTEM + SECRET)
    again = run(predictor, [SYSTEM, SECRET], None, **letters)
    assert (again.reused, again.result.logprobs) == (length - 1, first.result.logprobs)
    assert run(predictor, [SYSTEM, SECRET, first.result.text, "Go on."], None).reused >= length + 23
    assert run(predictor, [SYSTEM, SECRET, first.result.text[:20] + "?"], None).reused == length


@pytest.mark.parametrize(
    ("owner", "other", "cache_prompt", "is_shared"),
    [("a", "a", True, True), ("a", "b", True, False), (None, None, True, False), (None, "a", False, False)],
)
def test_drafts_come_from_earlier_answers_of_the_same_scope_alone(
    predictor, owner, other, cache_prompt, is_shared
):
    sources = set()
    run(predictor, [SECRET], owner, cache_prompt=cache_prompt)
    assert bool(pipeline_of(predictor).engine.runner.cache.kept_blocks) == cache_prompt
    pipeline_of(predictor).engine.listeners.append(
        lambda job, step, _: sources.update(step.draft.sources or ())
    )
    run(predictor, [SECRET], other)
    assert ("earlier_answers" in sources) == is_shared


texts = st.lists(st.integers(0, 1), min_size=1, max_size=11)


@settings(derandomize=True, max_examples=300)
@given(st.lists(st.tuples(texts, st.sets(st.integers(1, 11))), max_size=4), texts)
def test_a_match_without_a_scope_ends_at_the_last_boundary_that_it_reaches(stored, wanted):
    index, held = PrefixIndex(4), {}
    for number, (text, boundaries) in enumerate(stored):
        index.add(None, [3 * number + i for i in range(3)], text, sorted(boundaries))
        held |= {3 * number + i: text[4 * i : 4 * i + 4] for i in range(3)}
    ends = [end for text, own in stored for end in own if end <= len(text) and text[:end] == wanted[:end]]
    blocks, length, _ = index.find(None, wanted)
    assert length == max(ends, default=0)
    assert [token for block in blocks for token in held[block]][:length] == wanted[:length]


def test_a_boundary_goes_with_its_own_blocks_though_a_stranger_has_their_text():
    index = PrefixIndex(2)
    index.add(None, [0, 1], [5, 6, 7, 8], [4])
    index.add(None, [2, 3, 4], [5, 6, 7, 8, 9], [5])
    assert index.find(None, [5, 6, 7, 8])[:2] == ([0, 1], 4)
    index.forget(0)
    index.add(None, [0], [1, 2], [2])
    assert index.find(None, [5, 6, 7, 8]).length == 0
    assert index.find(None, [5, 6, 7, 8, 9])[:2] == ([2, 3, 4], 5)
