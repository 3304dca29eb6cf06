import random
import sys
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from predictor import GenerationSettings, PredictorError, Request, Step
from predictor.drafters.inference_with_reference import InferenceWithReference
from predictor.text.references import Reference
from tests.scripted import load, write_reciter


def started(drafter, tokens, longest, references=()):
    own = GenerationSettings(speculate_max_draft_token_num=longest)
    request = Request(list(tokens), len(tokens), own, 0, references)
    drafter.start(request, False)
    return request


def brute_force(references, prompt, output, largest, count):
    text = prompt + output
    for size in range(min(largest, len(text)), 0, -1):
        for source in (*references, prompt, output):
            for end in range(size, len(source)):
                if source[end - size : end] == text[-size:]:
                    return source[end : end + count]
    return []


def test_the_index_does_not_grow_with_the_ngram_size():
    text, peaks = random.Random(0).choices(range(300), k=3000), []
    for size in (3, 64):
        tracemalloc.start()
        started(InferenceWithReference(size, 128), text, 5, [text])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]


def test_an_isolated_request_matches_shorter_ngrams_in_a_shared_index():
    drafter, shared = InferenceWithReference(None, 128, free_rows=4), Reference([9, 2, 7, 1, 2, 8])
    for is_isolated, expected in ((False, (8,)), (True, (7,))):
        request = Request([1, 2], 2, GenerationSettings(), 0, [shared])
        drafter.start(request, is_isolated)
        assert drafter.propose(request, 9).tokens == expected


texts = st.lists(st.integers(0, 3), min_size=1, max_size=12) | st.lists(
    st.integers(0, 1), min_size=9, max_size=40
)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(
    references=st.lists(texts, max_size=2),
    prompt=texts,
    steps=st.lists(texts, max_size=6),
    largest=st.integers(1, 5) | st.just(64),
    count=st.integers(1, 6),
)
def test_drafts_follow_the_rule(references, prompt, steps, largest, count):
    drafter = InferenceWithReference(largest, 128)
    request = started(drafter, prompt, count, references)
    for step in [[], *steps]:
        request.tokens += step
        expected = brute_force(references, prompt, request.tokens[len(prompt) :], largest, count)
        assert list(drafter.propose(request, 99).tokens) == expected
        assert list(drafter.propose(request, 2).tokens) == expected[:2]


def test_the_length_rises_by_two_and_falls_by_one_for_each_request():
    drafter, lengths = InferenceWithReference(1, 128), []
    request, other = started(drafter, [*range(9), 0], 4), started(drafter, [*range(9), 0], 4)
    for is_right in [False, False, False, False, True, True, True, False]:
        draft = drafter.propose(request, 99)
        lengths.append(len(draft))
        path = range(len(draft) - (not is_right))
        drafter.observe(request, Step(draft=draft, path=path, tokens=(), rows=()))
    assert lengths == [4, 3, 2, 1, 1, 3, 4, 4]
    assert len(drafter.propose(other, 99)) == 4


class CountingList(list):
    reads = 0

    def __getitem__(self, index):
        found = super().__getitem__(index)
        self.reads += len(found) if isinstance(index, slice) else 1
        return found


def work_of_steps(history):
    """Lines run and tokens read in 20 steps, once the prompt is indexed."""
    drafter, lines = InferenceWithReference(3, 128), []
    request = started(drafter, history, 5)
    request.tokens = CountingList(history)
    drafter.propose(request, 5)
    request.tokens.reads, previous = 0, sys.gettrace()

    def trace(frame, event, _):
        lines.append(event)
        return trace

    sys.settrace(trace)
    try:
        for token in history[:20]:
            request.tokens.append(token)
            drafter.propose(request, 5)
    finally:
        sys.settrace(previous)
    return len(lines) + request.tokens.reads


@pytest.mark.parametrize("alphabet", [1, 50, 50_000])
def test_the_work_of_a_step_does_not_grow_with_the_history(alphabet):
    history = random.Random(0).choices(range(alphabet), k=50_000)
    assert 0 < work_of_steps(history) <= 1.1 * work_of_steps(history[:1000])


@pytest.mark.parametrize(("length", "size", "steps"), [(None, None, 5), (7, 1, 4), (7, 2, 2)])
def test_the_flags_reach_the_drafter(tmp_path, length, size, steps):
    options = {"speculate_max_draft_token_num": length, "speculate_max_ngram_size": size, "max_length": 8}
    predictor = load(write_reciter(tmp_path, "abcdefghijk"), "inference_with_reference", **options)
    (result,) = predictor.generate(["b-c-abcdefghijk a" if length else "abcdefghijk a"])
    assert (result.text, result.stats.steps) == ("bcdefghi", steps)


@pytest.mark.parametrize("value", ["0", "-3", "many"])
def test_a_bad_threshold_is_refused(tiny_model, monkeypatch, value):
    monkeypatch.setenv("INFER_WITH_REFERENCE_TOKENUM_THRESHOLD", value)
    with pytest.raises(PredictorError, match="THRESHOLD"):
        load(tiny_model, "inference_with_reference")
