"""A draft model reads along with the target, in groups of its cache."""

import random

import pytest

from predictor import Draft, GenerationSettings, Request
from predictor.drafters._source import Source
from predictor.drafters.auto import Auto
from predictor.evaluation.internals import engine_of, submit
from tests.internals import block_bytes, is_idle, poison_cache, record_passes, runners
from tests.scripted import PROMPTS, answers, load, load_drafting, total
from tests.tiny_model import write_tiny_model

WITH_MODEL = ["draft_model", "auto+model"]
FIXED = {"speculate_draft_policy": "fixed", "ignore_eos": True, "temperature": 0}


def text_of(seed, length):
    return "".join(random.Random(seed).choices("abcdefgh ", k=length))


def tokens_read(passes):
    return [sum(len(feed.tokens) for feed in feeds) for feeds in passes]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("long"), max_position_embeddings=4096)


@pytest.mark.parametrize("drafter", WITH_MODEL)
def test_one_budget_covers_both_models(model, tmp_path, drafter):
    draft = write_tiny_model(tmp_path, num_hidden_layers=3, num_key_value_heads=1)
    memory = 100 * block_bytes(load(model))
    cache = engine_of(load_drafting(model, drafter, draft, kv_cache_memory=memory)).runner.cache
    held = [group.storage.data.numpy().nbytes for group in cache.groups]
    assert len(held) == 2
    assert memory - cache.block_bytes < sum(held) <= memory


@pytest.mark.parametrize("drafter", WITH_MODEL)
def test_a_prompt_is_read_in_the_targets_chunks_and_a_second_turn_is_cached(model, drafter):
    predictor = load_drafting(model, drafter, model, cache_prompt=True, prefill_chunk_size=100, **FIXED)
    passes, first = record_passes(predictor, of_draft_model=True), text_of(0, 1200)
    predictor.generate([first])
    assert tokens_read(passes)[:12] == [100] * 11 + [99]  # the last is fed with the first guess
    passes.clear()
    (result,) = results = predictor.generate([first + "and then?"])
    assert sum(tokens_read(passes)) < 9 + 24
    assert answers(results) == answers(load(model, **FIXED).generate([first + "and then?"]))
    assert result.stats.steps < 12


@pytest.mark.parametrize("drafter", WITH_MODEL)
def test_answers_to_one_prompt_share_its_blocks_in_a_small_cache(model, drafter):
    memory = 4608 // 16 * block_bytes(load_drafting(model, drafter, model))
    options = {"kv_cache_memory": memory, "batch_size": 4, "cache_prompt": True}
    predictor = load_drafting(model, drafter, model, **options, **FIXED)
    passes, prompt = record_passes(predictor, of_draft_model=True), text_of(1, 2000)
    predictor.generate([prompt], max_length=1)
    results = predictor.generate([prompt] * 4)
    assert sum(tokens_read(passes)) < 2000 + 4 * 24
    assert total(results, "steps") < 4 * 12
    assert is_idle(predictor)


def test_a_model_that_has_fallen_behind_catches_up_a_chunk_a_step(model):
    predictor = load_drafting(model, "draft_model", model, cache_prompt=True, **FIXED)
    prompt, engine = text_of(2, 1000), engine_of(predictor)
    poison_cache(predictor)
    plain = predictor.generate([prompt], speculate_max_draft_token_num=0)  # fills the target's groups alone
    passes, job, read = record_passes(predictor, of_draft_model=True), submit(predictor, prompt, {}), []
    while not job.has_ended:
        engine.step()
        read.append(sum(tokens_read(passes)))
        passes.clear()
    assert answers([job.result]) == answers(plain)
    assert 1000 <= sum(read) < 1024
    assert max(read) <= 256 + 1
    assert job.stats.accepted == job.stats.drafted > 10


@pytest.mark.parametrize("seed", range(6))
def test_a_copy_of_the_target_is_always_right_whatever_is_shared_kept_or_evicted(model, seed):
    """So no stale key was read: any request may leave the draft model's group behind, or fill it."""
    rng = random.Random(seed)
    memory = rng.randint(7, 14) * block_bytes(load_drafting(model, "draft_model", model))
    options = {"batch_size": 3, "cache_prompt": True, "prefill_chunk_size": rng.choice([7, 16, 64])}
    predictor = load_drafting(model, "draft_model", model, kv_cache_memory=memory, **options, **FIXED)
    poison_cache(predictor)
    drafted = 0
    for _ in range(8):
        prompts = [text_of(rng.randrange(2), rng.randint(1, 70)) + rng.choice("xy") for _ in range(4)]
        each = [
            {"speculate_max_draft_token_num": rng.choice([0, 1, 7]), "max_length": rng.randint(1, 30)}
            for _ in prompts
        ]
        results = predictor.generate(prompts, each)
        assert not any(result.error for result in results)
        assert total(results, "accepted") == total(results, "drafted")
        drafted += total(results, "drafted")
    assert drafted > 50
    assert is_idle(predictor)


class Reader(Source):
    name = "reader"

    def __init__(self):
        self.chunks = []

    def read(self, chunks):
        self.chunks += [(start, end, hidden.numpy()) for _, start, end, hidden, _ in chunks]

    def propose(self, request, limit):
        return []


def test_a_source_gets_each_chunk_with_the_hidden_states_that_it_asked_for(tiny_model):
    def read(**options):
        predictor = load(tiny_model, reader := Reader(), **options)
        runners(predictor)[0].tap([1, 2])
        predictor.generate(PROMPTS[2:3])
        return reader.chunks

    ((_, length, whole),), chunks = read(), read(prefill_chunk_size=50)
    assert whole.shape == (length, 2, 64)
    assert [chunk[:2] for chunk in chunks] == [(0, 50), (50, 100), (100, length)]
    assert all((hidden == whole[start:end]).all() for start, end, hidden in chunks)


class Sure(Source):
    def __init__(self, name, tokens):
        self.name, self._tokens = name, tokens

    def propose(self, request, limit):
        return Draft(self._tokens, confidences=[0.7] * len(self._tokens))


def test_auto_merges_any_sources_with_its_copies():
    request = Request([1, 2, 3, 4, 1, 2, 3], 7, GenerationSettings(temperature=0), 0)
    auto = Auto(16, [Sure("first", [9, 8, 7]), Sure("second", [9])], remembers=False, file=None)
    auto.start(request, True)
    draft = auto.propose(request, 16)
    sources = {tuple(draft.tokens[node] for node in path): draft.sources[path[-1]] for path in draft.paths}
    assert [sources[path] for path in ((4,), (9,), (9, 8), (9, 8, 7))] == [
        "prompt",
        "second",
        "first",
        "first",
    ]
