"""What the prompts of a call begin alike with is read once, changes no bit, and is gone after the call."""

import gc
import random
import weakref

import pytest

from predictor.predictor import pipeline_of
from tests.engine.test_prefix_cache import fed
from tests.engine.test_windows import cache_of
from tests.internals import is_idle, poison_cache, record_passes
from tests.scripted import answers, load, load_drafting
from tests.tiny_model import RECURRENT, write_recurrent_model, write_sliding_model, write_tiny_model

PREAMBLE = "A shared preamble. " * 8
PROMPTS = [f"{PREAMBLE}{chr(65 + index) * 20}" for index in range(10)]
ALL = sum(map(len, PROMPTS))


@pytest.fixture(scope="module", params=["full", "sliding", *RECURRENT])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param in RECURRENT:
        return write_recurrent_model(folder, request.param)
    return write_sliding_model(folder) if request.param == "sliding" else write_tiny_model(folder)


@pytest.mark.parametrize("batch_size", [1, 4])
def test_each_call_reads_its_preamble_once_and_keeps_nothing(model, batch_size):
    options = {"batch_size": batch_size, "max_length": 1, "seed": 0}
    predictor, expected = load(model, cache_prompt=None, **options), load(model, **options).generate(PROMPTS)
    passes, counts = record_passes(predictor), []
    for _ in range(2):
        assert answers(predictor.generate(PROMPTS)) == answers(expected)
        counts.append(fed(passes))
        assert is_idle(predictor)
        assert not cache_of(predictor).kept_blocks
    # A recurrent state is kept at the end of a block.
    assert ALL - 9 * len(PREAMBLE) <= counts[0] == counts[1] <= ALL - 9 * (len(PREAMBLE) - 16)


@pytest.mark.parametrize("seed", range(3))
def test_any_prompts_get_the_answers_that_they_get_alone(model, seed):
    rng = random.Random(seed)
    starts = [PREAMBLE, PREAMBLE[:50], "Another, " * 9, ""]
    prompts = [rng.choice(starts) + "abc"[: rng.randrange(1, 4)] * rng.randrange(1, 9) for _ in range(9)]
    shared = {"seed": seed, "max_length": 8}
    options = {"batch_size": rng.randrange(2, 5), "prefill_chunk_size": rng.choice([9, 64]), **shared}
    predictor = load_drafting(model, "auto+model", model, cache_prompt=None, **options)
    poison_cache(predictor)
    assert answers(predictor.generate(prompts)) == answers(load(model, **shared).generate(prompts))


@pytest.mark.parametrize(
    ("options", "keywords"),
    [
        ({"cache_prompt": False}, {}),
        ({"benchmark": True}, {}),
        ({}, {"cache_prompt": False}),
        ({}, {"each": [{"cache_prompt": False}] * len(PROMPTS)}),
    ],
)
def test_every_prompt_is_read_whole_when_that_is_asked_for(tiny_model, options, keywords):
    predictor = load(tiny_model, max_length=1, **{"cache_prompt": None} | options)
    passes = record_passes(predictor)
    predictor.generate(PROMPTS, **keywords)
    assert fed(passes) == ALL


def test_a_call_that_is_closed_early_keeps_nothing(tiny_model):
    predictor = load(tiny_model, cache_prompt=None, batch_size=2)
    results = predictor.generate_each(PROMPTS)
    next(results)
    results.close()
    assert is_idle(predictor)
    assert not cache_of(predictor).kept_blocks


def test_texts_that_are_scored_as_answers_to_one_prompt_read_it_once(tiny_model):
    predictor, texts = load(tiny_model, cache_prompt=None, batch_size=2), ["yes", "no", "yes, yes", "never"]
    expected = predictor.score(texts, [PREAMBLE] * 4, cache_prompt=False)
    passes = record_passes(predictor)
    assert predictor.score(texts, [PREAMBLE] * 4) == expected
    assert fed(passes) < 2 * len(PREAMBLE)


def test_a_job_is_not_kept_for_the_sake_of_its_prompt(tiny_model):
    predictor, jobs = load(tiny_model, max_length=2, batch_size=1, cache_prompt=None), []
    pipeline = pipeline_of(predictor)
    pipeline.share_preambles()
    pipeline.engine.listeners.append(lambda job, *_: jobs.append((weakref.ref(job), job.preamble)))
    predictor.generate(["Shared: a"])
    gc.collect()
    assert jobs[0][0]() is None
    predictor.generate(["Shared: b"])
    assert jobs[-1][1] == len("Shared: ")
