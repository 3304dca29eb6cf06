"""Sliding layers give their blocks back, and that changes no bit of an answer."""

import random

import pytest

from predictor.evaluation.internals import engine_of
from predictor.evaluation.passes import forced_logits
from predictor.evaluation.row_check import TREE, check_rows
from predictor.graph.config import Config
from predictor.predictor import pipeline_of
from predictor.text.prompt import EncodedPrompt
from tests.engine.test_interruptions import interrupted_at
from tests.heads import write_constant_head
from tests.internals import block_bytes, is_idle, loses_no_window_block, poison_windows, record_passes
from tests.scripted import Oracle, TreeOracle, answers, load, total
from tests.tiny_model import write_sliding_model

LETTERS = {"logit_bias": dict.fromkeys(b"abcdef", 100), "seed": 0}
KEEP_ALL = {"prefill_chunk_size": 4096}  # a pass may then read the whole context
LAYER = 256  # bytes for each token


def text_of(seed, length):
    return "".join(random.Random(seed).choices("abcdefgh ", k=length))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    kinds = {
        "mixed": (("sliding", "full"), 40),
        "sliding": (("sliding", "sliding"), 150),
        "two windows": (("sliding", "full", "sliding"), 1),
    }
    return {name: write_sliding_model(tmp_path_factory.mktemp("window"), *own) for name, own in kinds.items()}


def sliding(model, *strategies, **options):
    predictor = load(model, *strategies, **LETTERS | options)
    assert cache_of(predictor).pooled
    poison_windows(predictor)
    return predictor


def keeping_all(model, *strategies, **options):
    predictor = load(model, *strategies, **LETTERS | options | KEEP_ALL)
    assert not cache_of(predictor).pooled
    return predictor


def cache_of(predictor):
    return engine_of(predictor).runner.cache


def add(predictor, *messages, count=1, scope="", **own):
    """`count` answers to one prompt."""
    pipeline, ends = pipeline_of(predictor), [len("".join(messages[:at])) for at in range(1, len(messages))]
    prompt = EncodedPrompt(list("".join(messages).encode()), False, boundaries=tuple(ends))
    settings = pipeline.resolve(own).settings
    jobs = [pipeline.job_from_tokens(prompt, settings, (), 0, scope) for _ in range(count)]
    for job in jobs:
        pipeline.engine.add(job)
    return jobs


def finish(predictor, jobs):
    for _ in range(3000):
        if all(job.has_ended for job in jobs):
            assert [job.fault for job in jobs] == [None] * len(jobs)
            return jobs
        engine_of(predictor).step()
    pytest.fail("the jobs never ended")


def reused(predictor, *messages, **own):
    return finish(predictor, add(predictor, *messages, **own))[0].reused


def assert_plain_under_a_random_schedule(predictor, rng, talks, plain, after_step=lambda: None):
    engine, asked = engine_of(predictor), []
    for _ in range(12):
        index, own = rng.randrange(5), {"scope": rng.choice(["", None]), "cache_prompt": rng.random() < 0.7}
        jobs = add(predictor, *talks[index], count=rng.choice([1, 1, 3]), seed=0, **own)
        asked += [(job, plain[index]) for job in jobs]
        for _ in range(rng.choice([0, 2, 15])):
            engine.step()
            after_step()
        if rng.random() < 0.1:
            engine.cancel(asked.pop(rng.randrange(len(asked)))[0])
    jobs, expected = zip(*asked, strict=True)
    assert answers([job.result for job in finish(predictor, jobs)]) == answers(expected)
    assert is_idle(predictor)


@pytest.mark.parametrize("seed", range(12))
def test_any_schedule_equals_keeping_every_token(models, monkeypatch, seed):
    rng, name = random.Random(seed), list(models)[seed % 3]
    if name == "two windows":
        monkeypatch.setattr(
            Config, "window", lambda self, layer, *_: self.get("sliding_window") and (1, 0, 200)[layer]
        )
    shared = {"block_size": rng.choice([16, 48, 64, 256]), "max_length": rng.choice([2, 20, 60])}
    shared |= rng.choice([{}, {}, {"cachekv_int8_type": "dynamic"}])
    if has_masks := seed % 5 == 4:
        shared |= {"decode_strategy": "block_confidence", "mask_token_id": 259, "confidence_threshold": 0.3}
    stems = [text_of(stem, rng.choice([100, 380, 700])) for stem in range(2)]
    talks = [(rng.choice(stems), text_of(rng.randrange(2), rng.randint(1, 500))) for _ in range(5)]
    prompts, baseline = ["".join(talk) for talk in talks], keeping_all(models[name], **shared)
    plain = [finish(baseline, add(baseline, prompt, seed=0))[0].result for prompt in prompts]
    drafter = rng.choice([Oracle, TreeOracle])(prompts, plain, rng.choice([3, 40]), rng.choice([2, 40]))
    tokens = max(rng.choice([1400, 2000, 6000]), 9 * shared["block_size"])
    predictor = sliding(
        models[name],
        *(() if has_masks else (drafter, "exact")),
        batch_size=rng.randint(1, 6),
        prefill_chunk_size=rng.choice([37, 128, 300]),
        kv_cache_memory=tokens // shared["block_size"] * block_bytes(baseline),
        **shared,
    )
    engine, cache = engine_of(predictor), cache_of(predictor)

    def check_windows():
        for group in cache.pooled:  # the window, its chunk and the margins; then one pass
            most = group.storage.shape.window + 128 + 4 * cache.block_size + 300 + 256
            held = (group.total_blocks - group.free_blocks) * cache.block_size
            assert held <= most * len(engine.scheduler.running)

    assert_plain_under_a_random_schedule(predictor, rng, talks, plain, check_windows)
    assert loses_no_window_block(predictor)


@pytest.mark.parametrize("cache_prompt", [False, True])
def test_requests_that_outgrow_the_windows_blocks_are_preempted(models, cache_prompt):
    prompts, shared = [text_of(seed, 20 + seed) for seed in range(6)], {"max_length": 170}
    plain = keeping_all(models["sliding"], **shared).generate(prompts)
    options = {"batch_size": 6, "kv_cache_memory": 2 * 850 * LAYER, "cache_prompt": cache_prompt}
    predictor = sliding(models["sliding"], TreeOracle(prompts, plain, 6), "exact", **options, **shared)
    passes = record_passes(predictor)
    assert answers(predictor.generate(prompts)) == answers(plain)
    assert sum(feed.start == 0 for feeds in passes for feed in feeds) > len(prompts)
    assert loses_no_window_block(predictor)


@pytest.mark.parametrize(("name", "context"), [("mixed", 2080), ("sliding", 4096)])
def test_a_budget_holds_a_longer_context_and_all_of_it_can_be_used(models, name, context):
    memory = {"kv_cache_memory": 2 * 1504 * LAYER}
    assert "context 1504 (limited" in keeping_all(models[name], **memory).describe()
    predictor, prompts = sliding(models[name], batch_size=2, **memory), [text_of(0, context - 5), "a" * 900]
    limited = " (limited by kv_cache_memory)" if context < 4096 else ""
    assert f"context {context}{limited}," in predictor.describe()
    assert pipeline_of(predictor).info.context_length == context
    assert sum(group.storage.data.numpy().nbytes for group in cache_of(predictor).groups) <= 2 * 1504 * LAYER
    expected = keeping_all(models[name], total_max_length=context).generate(prompts)
    assert answers(predictor.generate(prompts)) == answers(expected)


def test_a_budget_runs_more_requests(models):
    def most_at_once(predictor):
        passes = record_passes(predictor)
        predictor.generate([text_of(seed, 1100) for seed in range(4)])
        return max(map(len, passes))

    options = {"kv_cache_memory": 2 * 2000 * LAYER, "batch_size": 4}
    assert most_at_once(keeping_all(models["sliding"], **options)) == 1
    assert most_at_once(sliding(models["sliding"], **options)) == 4


def test_a_window_that_nearly_covers_the_context_is_an_ordinary_group(models):
    assert not cache_of(load(models["sliding"], total_max_length=512)).pooled


@pytest.mark.parametrize(("cache_prompt", "prompt", "answer"), [(False, 3000, 2), (True, 10, 900)])
def test_a_long_request_stops_touching_memory(models, cache_prompt, prompt, answer):
    predictor = sliding(models["mixed"], cache_prompt=cache_prompt, max_length=answer)
    predictor.generate([text_of(0, prompt)])
    cache = cache_of(predictor)
    (group,) = cache.pooled
    assert group.total_blocks == 4096 // 16
    assert group.touched_blocks * 16 <= (720 if prompt > 10 else 240)
    assert cache.touched_bytes == (cache.touched_blocks + group.touched_blocks) * 16 * LAYER


@pytest.mark.parametrize("scope", ["", None])
def test_turns_repeats_and_system_prompts_are_reused_in_a_small_pool(models, scope):
    predictor = sliding(models["mixed"], cache_prompt=True, kv_cache_memory=(4096 + 1100) * LAYER)
    system, question = text_of(0, 500), "?" + text_of(1, 1800)
    (first,) = finish(predictor, add(predictor, system, question, scope=scope, max_length=200))
    talk = [system, question, first.result.text]
    assert reused(predictor, *talk, "Go on.", scope=scope) >= len("".join(talk)) - 1
    assert reused(predictor, system, question, scope=scope) == len(system + question) - 1
    assert reused(predictor, system, "!" + question[:99], scope=scope) == len(system)
    assert reused(predictor, system, question, scope="another") == 0


def test_with_room_a_prompt_is_reused_to_the_token(models):
    predictor, text = sliding(models["mixed"], cache_prompt=True), text_of(0, 1500)
    assert [reused(predictor, text[:end] + "?") for end in (1500, 777, 130)] == [0, 777, 130]


@pytest.mark.parametrize("scope", ["", None])
def test_a_prefix_whose_window_has_gone_is_read_again_and_then_reused(models, scope):
    predictor = sliding(models["mixed"], cache_prompt=True, kv_cache_memory=(4096 + 1100) * LAYER)
    system = text_of(0, 500)
    reused(predictor, system, "first", scope=scope)
    for seed in range(1, 9):  # their windows take its place, while the other layers keep it
        reused(predictor, text_of(seed, 160), scope=scope)
    assert cache_of(predictor).prefixes.find(scope, list(system.encode())).length == len(system)
    assert [reused(predictor, system, ending, scope=scope) for ending in "xyz"] == [0, 500, 500]


def test_the_place_where_prompts_part_is_kept_once_it_is_known(models):
    predictor = sliding(models["mixed"], cache_prompt=True, kv_cache_memory=(4096 + 1100) * LAYER)
    prompts = [text_of(0, 500) + mark + text_of(1, 1100) for mark in "xyz"]
    assert [reused(predictor, prompt) for prompt in prompts][::2] == [0, 500]


def test_without_a_scope_a_shortened_match_still_ends_with_a_message(models):
    for scope, expected in (("", range(301, 1500)), (None, [300])):
        predictor = sliding(models["mixed"], cache_prompt=True)
        talk = [text_of(0, 300), text_of(1, 1200)]
        reused(predictor, *talk, scope=scope)
        cache = cache_of(predictor)
        cache.pooled[0].release(cache.prefixes.find(scope, list("".join(talk).encode())).blocks[-2])
        assert reused(predictor, *talk, scope=scope) in expected


@pytest.mark.parametrize("batch_size", [1, 3])
def test_choices_read_their_prompt_once_though_the_first_slides_past_it(models, batch_size):
    predictor = sliding(models["mixed"], batch_size=batch_size, max_length=200)
    jobs = finish(predictor, add(predictor, text_of(0, 900), count=3))
    assert [job.reused for job in jobs] == [0, 899, 899]
    assert loses_no_window_block(predictor)


@pytest.mark.parametrize("drafter", ["draft_model", "draft_head"])
def test_a_draft_model_that_slides_too_and_a_head(models, tmp_path, drafter):
    model, prompts = models["sliding"], [text_of(0, 900) + ending for ending in "xyz"]
    draft = (
        model if drafter == "draft_model" else write_constant_head(tmp_path, model, [{97: 0.5, 98: 0.4}] * 2)
    )
    options = {"draft_model_name_or_path": str(draft), "speculate_draft_policy": "fixed", "batch_size": 2}
    results = sliding(model, drafter, cache_prompt=True, **options).generate(prompts)
    assert answers(results) == answers(keeping_all(model).generate(prompts))
    assert total(results, "accepted") > 3


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_line_leaks_no_block(models):
    options = {"cache_prompt": True, "batch_size": 2, "max_length": 2, "block_size": 64}
    predictor, prompts = sliding(models["mixed"], **options), [text_of(0, 300) + ending for ending in "xy"]
    expected = answers(predictor.generate(prompts))

    def work():
        predictor.predict(prompts, cache_prompt=False)
        predictor.predict(prompts)

    for line in random.Random(0).sample(range(1, interrupted_at(0, work)), 30):
        interrupted_at(line, work)
        assert answers(predictor.generate(prompts)) == expected, line
        assert is_idle(predictor), line
        assert loses_no_window_block(predictor), line


def test_passes_outside_the_loop_slide_too(models):
    tokens = list(text_of(0, 1800).encode())
    ours, theirs = (engine_of(make(models["mixed"])).runner for make in (sliding, keeping_all))
    for (_, own), (_, other) in zip(
        *(forced_logits(one, tokens, 900) for one in (ours, theirs)), strict=True
    ):
        assert own.numpy().tobytes() == other.numpy().tobytes()
    assert check_rows(ours, tokens[:930], TREE).status == "ok"
