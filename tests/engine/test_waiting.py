"""No request waits for work that is not its own, and no prompt is read twice."""

import pytest

from predictor.evaluation.internals import engine_of, submit
from predictor.predictor import pipeline_of
from predictor.text.prompt import EncodedPrompt
from tests.internals import block_bytes, is_idle, record_passes
from tests.scripted import load

LETTERS = {"logit_bias": dict.fromkeys(b"abcdef", 100), "seed": 0}


def add_choices(predictor, text, count, scope="", **own):
    """As the server does for `n`."""
    pipeline, prompt, jobs = pipeline_of(predictor), EncodedPrompt(list(text.encode()), False), []
    for seed in range(count):
        settings = pipeline.resolve(own | {"seed": seed}).settings
        jobs.append(pipeline.job_from_tokens(prompt, settings, (), seed, scope, caller=id(prompt)))
        pipeline.engine.add(jobs[-1])
    return jobs


def finish(predictor, *jobs):
    for _ in range(2000):
        if all(job.has_ended for job in jobs):
            return
        engine_of(predictor).step()
    pytest.fail("the jobs never ended")


def test_a_short_prompt_goes_in_the_next_step_and_the_long_one_still_moves(tiny_model):
    predictor = load(tiny_model, batch_size=2, prefill_chunk_size=32, max_length=1)
    long = submit(predictor, "a" * 400, {})
    for _ in range(5):
        before, short = long.cached, submit(predictor, "hello", {})
        engine_of(predictor).step()
        assert short.result
        assert long.cached == before + 27


def test_callers_take_turns(tiny_model):
    predictor = load(tiny_model, batch_size=2, max_length=4, ignore_eos=True)
    many = add_choices(predictor, "abc", 40)
    engine_of(predictor).step()
    finish(predictor, submit(predictor, "x", {"max_length": 1}))
    assert sum(job.has_ended for job in many) <= 3


@pytest.mark.parametrize(("scope", "cache_prompt"), [("", False), ("a", True), (None, True), (None, False)])
@pytest.mark.parametrize(("batch_size", "max_length"), [(4, 5), (4, 1), (1, 5)])
def test_choices_read_their_prompt_once(tiny_model, scope, cache_prompt, batch_size, max_length):
    text, shared = "the cat sat on the mat; " * 5, {"max_length": max_length, "ignore_eos": True}
    predictor = load(
        tiny_model, batch_size=batch_size, prefill_chunk_size=50, cache_prompt=cache_prompt, **shared
    )
    passes = record_passes(predictor)
    finish(predictor, *(jobs := add_choices(predictor, text, 4, scope)))
    assert sum(len(feed.tokens) for feeds in passes for feed in feeds) == len(text) - 1 + 4 * max_length
    alone = load(tiny_model, **shared).generate([text] * 4, [{"seed": seed} for seed in range(4)])
    assert [job.result.logprobs for job in jobs] == [result.logprobs for result in alone]
    assert is_idle(predictor)
    assert bool(engine_of(predictor).runner.cache.kept_blocks) == cache_prompt


def test_admission_counts_the_blocks_that_are_shared(tiny_model):
    memory = 16 * block_bytes(load(tiny_model))
    predictor = load(tiny_model, batch_size=3, kv_cache_memory=memory, cache_prompt=True, ignore_eos=True)
    for ending in "xyz":
        submit(predictor, "a" * 160 + ending, {})
        engine_of(predictor).step()
    assert len(engine_of(predictor).scheduler.running) == 3


def test_an_unread_stream_gives_up_its_place_and_loses_nothing(tiny_model):
    predictor = load(tiny_model, max_length=200, **LETTERS)
    expected = predictor.predict(["x"])[0]
    stream, passes = predictor.stream_predict("x"), record_passes(predictor)
    first = next(stream)
    predictor.predict(["y"], max_length=3)
    assert len(passes) < 10
    assert first + "".join(stream) == expected


def test_two_streams_that_are_read_in_turn_do_not_thrash(tiny_model):
    predictor = load(tiny_model, max_length=200, **LETTERS)
    expected, passes = [predictor.predict([prompt])[0] for prompt in "xy"], record_passes(predictor)
    pairs = list(zip(predictor.stream_predict("x"), predictor.stream_predict("y"), strict=True))
    assert ["".join(pieces) for pieces in zip(*pairs, strict=True)] == expected
    assert sum(len(feed.tokens) for feeds in passes for feed in feeds) < 3 * 400
