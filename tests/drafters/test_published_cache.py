"""A published head's logits depend on the text alone, however that came into the cache."""

import random

import numpy as np
import pytest

from predictor.engine.scheduler import LEAST_SAVING
from predictor.evaluation.internals import engine_of
from predictor.predictor import pipeline_of
from tests.drafters.published import KINDS, few_tokens, watch_logits
from tests.engine.test_windows import add, finish, reused
from tests.heads import head_of, steps_of
from tests.internals import block_bytes, is_idle, poison_cache, reserved_bytes, state_bytes
from tests.published_heads.folders import stored_files
from tests.scripted import PROMPTS, answers, load, total

SHARED = bytes(range(40, 88)).decode()  # three blocks
GREEDY = {"temperature": 0, "max_length": 10, "logit_bias": dict.fromkeys(range(97, 123), 100)}


def reuses_of(predictor):
    """A list that gains, for each request, how many tokens of its prompt the cache held."""
    reuses = []

    def note(job, step, timing):
        if job.request.output_length == len(step.tokens):
            reuses.append(job.reused)

    engine_of(predictor).listeners.append(note)
    return reuses


def assert_same_logits(heads, case, rounds, **options):
    """As each prompt gives alone in an empty cache. A round is prompts, or makes them of the last results."""
    known, plain = {}, heads.plain(case, **GREEDY)
    alone, busy = heads.load(case, cache_prompt=False, **GREEDY), heads.load(case, **GREEDY | options)
    poison_cache(busy)
    reuses = reuses_of(busy)
    expected, found, results = watch_logits(alone, known), watch_logits(busy, known), []
    for prompts in rounds:
        prompts = prompts(results[-1]) if callable(prompts) else prompts
        wanted = plain.generate(prompts)
        known.update(
            (tuple(prompt.encode()), own.token_ids) for prompt, own in zip(prompts, wanted, strict=True)
        )
        for prompt in prompts:
            alone.generate([prompt])
        results += busy.generate(prompts)
        assert answers(results[-len(prompts) :]) == answers(wanted)
    assert found.keys() == expected.keys()
    assert total(results, "accepted")
    for text, all_logits in found.items():
        for logits in all_logits:
            np.testing.assert_array_equal(logits, expected[text][0])
    assert is_idle(busy)
    return reuses


@pytest.mark.no_cover
@pytest.mark.parametrize("case", KINDS)
def test_prefix_hits_leave_no_stale_row(heads, case):
    """Prompts part within a block, at its end and one token after it. Then each comes again."""
    prompts = [f"{SHARED[:count]}{last}, {SHARED[:20]}" for count in (48, 32, 33, 21) for last in "yz"]
    rounds = [[prompt] for prompt in prompts] + [prompts]
    reuses = assert_same_logits(heads, case, rounds, cache_prompt=True, prefill_chunk_size=13, batch_size=3)
    assert min(reuses[-8:]) >= 16


@pytest.mark.parametrize("case", KINDS)
def test_a_next_turn_finds_the_rows_of_the_last_answer(heads, case):
    rounds = [[SHARED], lambda last: [f"{SHARED}{last.text}..."]]
    reuses = assert_same_logits(heads, case, rounds, cache_prompt=True)
    assert reuses[1] >= len(SHARED) + 5


@pytest.mark.parametrize("case", ["eagle3", "mtp_qwen3_5"])
def test_strangers_and_answers_to_one_prompt_still_share_it(heads, case):
    """A head's last row of a prompt depends on the answer, so they share one token less."""
    predictor = heads.load(case, cache_prompt=True, batch_size=2, **GREEDY)
    pipeline, reuses, steps = pipeline_of(predictor), reuses_of(predictor), steps_of(predictor)
    settings = pipeline.resolve({}).settings
    for text, count in ((SHARED, 2), (SHARED + "?!", 1), (SHARED[:-1] + "?!", 1)):
        prompt = pipeline.job_from_text(text, pipeline.resolve({}), 0).prompt
        jobs = [pipeline.job_from_tokens(prompt, settings, (), 0, scope=None) for _ in range(count)]
        for job in jobs:
            pipeline.engine.add(job)
        while not all(job.has_ended for job in jobs):
            pipeline.engine.step()
        drafts = [[step.draft.tokens for request, step in steps if request is job.request] for job in jobs]
        assert drafts[0][1]
        assert drafts[0][1][:1] == drafts[-1][1][:1]
    shared = len(SHARED) - (1 if case == "eagle3" else LEAST_SAVING)  # where a recurrent state is kept
    assert reuses == [0, shared, shared, 0]


def test_a_shared_system_prompt_is_counted_without_a_scope(heads):
    predictor = heads.load("mtp_qwen3_5", cache_prompt=True, max_length=1)
    jobs = [finish(predictor, add(predictor, SHARED, question * 9, scope=None))[0] for question in "yz"]
    assert [job.public_reuse for job in jobs] == [0, len(SHARED) - 1]


@pytest.mark.parametrize("order", [1, -1])
def test_without_a_scope_a_guess_never_gains_the_rows_of_a_strangers_text(heads, order):
    """The head reads none of the guess, and an isolated request then reuses only what the head holds."""
    for guess in (SHARED[:33], SHARED[:20] + "?" * 13):
        predictor = heads.load("eagle3", cache_prompt=True, max_length=1)
        for text, most in [(SHARED, None), (guess, 0)][::order]:
            reused(predictor, text, scope=None, speculate_max_draft_token_num=most)
        assert reused(predictor, guess, scope=None, speculate_verify_strategy="rejection", temperature=1) == 0


@pytest.mark.no_cover
@pytest.mark.parametrize("cache_prompt", [False, True])
@pytest.mark.parametrize("case", ["eagle3", "dspark", "mtp_ernie"])
def test_preemption_changes_no_draft(heads, case, cache_prompt):
    """The drafts are an isolated request's, which is sure of room for them."""

    def drafts(**options):
        predictor = heads.load(
            case, strategy="rejection", cache_prompt=cache_prompt, max_length=50, **options
        )
        steps, scheduler, preempted = steps_of(predictor), engine_of(predictor).scheduler, []
        scheduler._preempt = lambda job, preempt=scheduler._preempt: preempted.append(job) or preempt(job)
        poison_cache(predictor)
        results = predictor.generate([SHARED[:20], SHARED[:30], SHARED[5:25]], **few_tokens(predictor, 3))
        assert is_idle(predictor)
        guesses = {
            (request.tokens[0], request.prompt_length, step.rows[0].position): step.draft
            for request, step in steps
        }
        return answers(results), {at: (own.tokens, own.confidences) for at, own in guesses.items()}, preempted

    *expected, never = drafts(batch_size=1)
    *found, preempted = drafts(
        batch_size=3, kv_cache_memory=10 * block_bytes(heads.load(case)), prefill_chunk_size=7
    )
    assert preempted
    assert not never
    assert found == expected


def test_a_request_that_has_lost_its_place_can_be_cancelled(heads):
    predictor = heads.load("eagle3", cache_prompt=True, batch_size=1, **GREEDY)
    unread = predictor.stream_predict(SHARED, max_length=60)
    next(unread)
    expected = answers(predictor.generate([SHARED[:20]]))
    assert engine_of(predictor).scheduler.waiting
    unread.close()
    assert is_idle(predictor)
    assert answers(predictor.generate([SHARED[:20]])) == expected


@pytest.mark.parametrize("case", ["eagle3", "z_lab_recurrent", "mtp_qwen3_5"])
def test_an_isolated_request_repeats_after_the_head_has_rested(heads, case):
    predictor = heads.load(case, cache_prompt=True, batch_size=4)
    settings = few_tokens(predictor, 3) | {"speculate_verify_strategy": "rejection"}
    fresh = heads.load(case, cache_prompt=False)
    poison_cache(predictor)
    head_of(predictor).network.rest(True, [])
    predictor.generate(PROMPTS[2:3], temperature=0, max_length=2)
    steps, expected = steps_of(predictor), steps_of(fresh)
    reuses = reuses_of(predictor)
    for _ in range(2):
        results = predictor.generate(PROMPTS[2:3], **settings)
        assert answers(results) == answers(fresh.generate(PROMPTS[2:3], **settings))
    assert reuses[0] == 0
    assert reuses[1] > 100
    assert sorted(step.draft.confidences or () for _, step in steps) == sorted(
        step.draft.confidences or () for _, step in expected
    )


@pytest.mark.parametrize("case", ["eagle3", "z_lab_sliding"])
def test_a_head_drafts_around_blocks_that_it_never_filled(heads, case):
    predictor = heads.load(case, cache_prompt=True)
    poison_cache(predictor)
    predictor.generate([SHARED[:40]], speculate_max_draft_token_num=0, max_length=1)
    settings, prompts = few_tokens(predictor), [SHARED[:40] + "ab"]
    reuses = reuses_of(predictor)
    steps, results = steps_of(predictor), predictor.generate(prompts, **settings)
    assert answers(results) == answers(heads.plain(case).generate(prompts, **settings))
    assert reuses[0] >= 39
    # It waits for the first block that it can fill from the start.
    assert [bool(step.draft) for _, step in steps[:10]] == [False] * 8 + [True] * 2
    assert total(results, "accepted")


@pytest.mark.parametrize("case", ["eagle3", "z_lab_recurrent"])
def test_its_cache_is_within_the_one_budget(heads, case):
    options = {"kv_cache_memory": 2_000_000, "batch_size": 64}
    predictor = heads.load(case, **options)
    assert block_bytes(predictor) > block_bytes(heads.plain(case, **options))
    assert 2_000_000 - block_bytes(predictor) < reserved_bytes(predictor) <= 2_000_000


def test_an_8_bit_cache_covers_it(heads):
    predictor = heads.load("eagle3", cachekv_int8_type="dynamic")
    settings, plain = (
        few_tokens(predictor),
        load(heads.target("eagle3"), cachekv_int8_type="dynamic", ignore_eos=True),
    )
    results = predictor.generate(PROMPTS[:2], **settings)
    assert engine_of(predictor).runner.cache.head.storage.shape.dtype == "int8"
    assert answers(results) == answers(plain.generate(PROMPTS[:2], **settings))
    assert total(results, "accepted")


@pytest.mark.parametrize("seed", range(6))
def test_random_schedules_keep_plain_decodings_text_and_an_isolated_requests(heads, tmp_path, seed):
    """On recurrent and sliding targets, in little memory, with a head that rests at random."""
    rng = random.Random(seed)
    case = ["mtp_qwen3_5", "z_lab_recurrent", "eagle3_qwen3"][seed % 3]
    target = heads.target(case)
    if case == "eagle3_qwen3":
        files = stored_files("qwen3")
        files.config.update(use_sliding_window=True, sliding_window=8)
        files.config["layer_types"][::2] = ["sliding_attention"] * 5
        target = files.write_with_tokenizer(tmp_path)
    method, usual = ["draft_head", "auto"][seed % 2], {"ignore_eos": True, "max_length": 20}
    with_head = usual | {"draft_model_name_or_path": heads.head(case), "speculate_draft_policy": "fixed"}
    plain, alone = load(target, **usual), load(target, method, cache_prompt=False, batch_size=1, **with_head)
    memory = 14 * block_bytes(alone) + (6 * state_bytes(alone)[0] if case != "eagle3_qwen3" else 0)
    chunk = rng.choice([5, 16, 64])
    busy = load(
        target,
        method,
        cache_prompt=True,
        batch_size=4,
        kv_cache_memory=memory,
        prefill_chunk_size=chunk,
        **with_head,
    )
    poison_cache(busy)
    engine_of(busy).listeners.append(lambda *_: head_of(busy).network.rest(rng.random() < 0.3, []))
    for _ in range(2):
        prompts = [SHARED[: rng.choice([16, 17, 32, 48])] + rng.choice(["", "y", "zz" * 9]) for _ in range(6)]
        each = [
            few_tokens(busy, 3)
            | {"seed": rng.randrange(99), "speculate_max_draft_token_num": rng.choice([0, 3, 40])}
            | {"speculate_verify_strategy": rng.choice(["exact", "rejection"])}
            for _ in prompts
        ]
        expected = [
            (plain if own["speculate_verify_strategy"] == "exact" else alone).generate([prompt], **own)[0]
            for prompt, own in zip(prompts, each, strict=True)
        ]
        results = busy.generate(prompts, each)
        assert answers(results) == answers(expected)
        assert total(results, "drafted")
    assert is_idle(busy)
