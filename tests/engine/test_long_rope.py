"""LongRoPE gives transformers' logits at every length, however the text came to be in the cache."""

import functools
import shutil

import numpy as np
import pytest
import torch

from predictor.evaluation.internals import engine_of
from predictor.evaluation.passes import forced_logits
from predictor.evaluation.row_check import TREE, cached, check_rows
from predictor.state.draft import NO_DRAFT
from predictor.state.long_rope import LongRope
from tests.engine.test_windows import add, finish, text_of
from tests.heads import write_constant_head
from tests.internals import (
    block_bytes,
    is_idle,
    loses_no_window_block,
    poison_cache,
    poison_windows,
    record_passes,
)
from tests.models.adapters import change_settings
from tests.models.saved import SAMPLED, save_with_transformers
from tests.reference import load_reference, reference_logits, reference_logprobs
from tests.scripted import TreeOracle, answers, load, total

L = 40  # within a block
TEXT = text_of(0, 400)
# Their answers end before L, end just after it, cross it, or begin beyond it.
PROMPTS = [TEXT[:length] for length in (5, L - 15, L - 14, L - 7, L - 1, L, L + 1, L + 30)]
SHARED = SAMPLED | {"max_length": 16}
LETTERS = {"logit_bias": dict.fromkeys(b"abcdefgh", 50)}  # so that an answer reads back the same
BLOCKS = {"decode_strategy": "block_confidence", "mask_token_id": 259, "n_future_tokens": 6}


def save_phi(folder, short_length=L, long_factor=(1.0, 2, 3, 4, 6, 8, 16, 32), **settings):
    lists = {"short_factor": [1.0] * 8, "long_factor": list(long_factor), "attention_factor": 1.0}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **lists}
    return save_with_transformers(
        folder, "phi3", rope_parameters=rope, original_max_position_embeddings=short_length, **settings
    )


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_phi(tmp_path_factory.mktemp("long_rope"))


@pytest.fixture(scope="module")
def plain(model):
    return load(model, **SHARED).generate(PROMPTS)


@pytest.fixture(scope="module")
def next_logits(model):
    """From transformers' pass over just that text."""
    reference = load_reference(model)
    return functools.cache(lambda *text: reference_logits(reference, text, [0])[0])


def test_each_token_has_the_logprob_of_transformers(plain, next_logits):
    for prompt, result in zip(PROMPTS, plain, strict=True):
        answer = result.token_ids
        logits = torch.stack([next_logits(*prompt.encode(), *answer[:count]) for count in range(16)])
        np.testing.assert_allclose(result.logprobs, reference_logprobs(logits, answer), atol=1e-4)


def test_only_a_text_that_crosses_is_read_again(model):
    predictor = load(model, prefill_chunk_size=16, **SHARED)
    passes, again = record_passes(predictor), []
    for prompt in PROMPTS:
        predictor.generate([prompt])
        again.append(sum(len(feed.tokens) for (feed,) in passes) - len(prompt) - 15)
        passes.clear()
    assert again == [0, 0, L, L, L, L, 0, 0]


@pytest.mark.parametrize("blocks", [7, 100])
@pytest.mark.parametrize("cache_prompt", [False, True])
def test_trees_batches_chunks_and_preemption_change_no_bit(model, plain, blocks, cache_prompt):
    options = {"batch_size": 5, "prefill_chunk_size": 13, "cache_prompt": cache_prompt, **SHARED}
    memory = blocks * block_bytes(load(model))
    predictor = load(model, TreeOracle(PROMPTS, plain, 9), "exact", kv_cache_memory=memory, **options)
    poison_cache(predictor)
    for _ in range(2):
        results = predictor.generate(PROMPTS)
        assert answers(results) == answers(plain)
        assert total(results, "accepted") > 50
        assert is_idle(predictor)


def test_sliding_layers_start_over_too(tmp_path):
    folder = save_phi(tmp_path, 300, sliding_window=9, max_position_embeddings=4096)
    prompts = [TEXT[:295], TEXT[:310], TEXT[:290]]
    predictor = load(folder, "auto", batch_size=3, prefill_chunk_size=32, cache_prompt=True, **SHARED)
    assert engine_of(predictor).runner.cache.pooled
    poison_windows(predictor)
    assert answers(predictor.generate(prompts)) == answers(load(folder, **SHARED).generate(prompts))
    assert loses_no_window_block(predictor)


@pytest.mark.parametrize("scope", ["", None])
def test_a_prompt_reuses_only_keys_of_its_kind(model, scope):
    predictor, baseline = load(model, cache_prompt=True, **SHARED), load(model, **SHARED)
    tails = [TEXT[20:30], TEXT[20:50], "!" + TEXT[:5], TEXT[20:50], "!" + TEXT[:30]]
    for tail, hit in zip(tails, [0, 0, 20, 49, 20], strict=True):
        (job,) = finish(predictor, add(predictor, TEXT[:20], tail, scope=scope, max_length=4))
        assert answers([job.result]) == answers(baseline.generate([TEXT[:20] + tail], max_length=4))
        assert job.reused == hit


def test_a_long_text_without_a_scope_is_reused_only_by_whole_messages(model):
    predictor = load(model, cache_prompt=True, max_length=1)
    finish(predictor, add(predictor, TEXT[:20], TEXT[20:60], scope=None))
    (job,) = finish(predictor, add(predictor, TEXT[:20], TEXT[20:55] + "!", scope=None))
    assert job.reused == 20


@pytest.mark.parametrize(("length", "hit"), [(11, 0), (12, L + 1)])
def test_the_next_turn_reuses_an_answer_only_if_it_was_read_as_long(model, length, hit):
    predictor = load(model, cache_prompt=True, **SHARED, **LETTERS)
    turn = TEXT[:30] + predictor.generate([TEXT[:30]], max_length=length)[0].text + "more"
    (job,) = finish(predictor, add(predictor, turn))
    assert answers([job.result]) == answers(load(model, **SHARED, **LETTERS).generate([turn]))
    assert job.reused == hit


@pytest.mark.parametrize("batch_size", [2, 4])
def test_answers_to_one_prompt_share_only_keys_of_their_kind(model, batch_size):
    predictor, prompt = load(model, batch_size=batch_size, **SHARED), TEXT[: L - 3]
    # One leaves early, so that in the smaller batch a short answer starts beside a long one.
    jobs = add(predictor, prompt, count=4)
    for _ in range(8):
        engine_of(predictor).step()
    engine_of(predictor).cancel(jobs.pop(0))
    expected = answers(load(model, **SHARED).generate([prompt], seed=jobs[0].request.seed))
    for job in finish(predictor, jobs):
        assert answers([job.result]) == expected
    assert is_idle(predictor)


@pytest.mark.parametrize("strategy", [None, "exact"])
def test_no_mask_block_reaches_across(model, strategy):
    predictor = load(model, strategy=strategy, confidence_threshold=0, batch_size=3, **BLOCKS, **SHARED)
    passes = record_passes(predictor)
    results = predictor.generate(PROMPTS, seed=7)
    short_positions = {
        position
        for feeds in passes
        for feed in feeds
        if not feed.is_long
        for position, _, _ in feed.draft.views(feed.start + len(feed.tokens))
    }
    assert max(short_positions) == L - 1
    solo = load(model, **SHARED) if strategy else predictor
    assert answers(results) == answers([solo.generate([prompt], seed=7)[0] for prompt in PROMPTS])


@pytest.mark.parametrize("method", ["draft_model", "auto"])
def test_a_draft_model_changes_with_its_target(model, method):
    shared = SHARED | {"temperature": 0, "speculate_draft_policy": "fixed", "cache_prompt": True}
    predictor = load(model, method, draft_model_name_or_path=str(model), batch_size=3, **shared)
    poison_cache(predictor)
    results = predictor.generate(PROMPTS)
    assert answers(results) == answers(load(model, **shared).generate(PROMPTS))
    assert total(results, "accepted") > 50
    if method == "draft_model":
        assert total(results, "accepted") == total(results, "drafted")


def test_beside_a_target_without_it_a_draft_model_keeps_one_kind(tmp_path):
    """Its long frequencies are those of one target, and its short ones those of the other."""
    draft = save_phi(tmp_path / "draft", long_factor=[4.0] * 8)
    for context, factor in ((L, 1.0), (512, 4.0)):
        target = shutil.copytree(draft, tmp_path / str(context))
        change_settings(target / "config.json", rope_parameters={"rope_type": "linear", "factor": factor})
        options = SHARED | {"temperature": 0, "speculate_draft_policy": "fixed", "total_max_length": context}
        predictor = load(target, "draft_model", draft_model_name_or_path=str(draft), **options)
        results = predictor.generate(PROMPTS if context > L else PROMPTS[:1])
        assert total(results, "accepted") == total(results, "drafted") > 0


@pytest.mark.parametrize(
    ("own", "target", "expected"),
    [((), (40,), ()), ((100,), (40,), ()), ((60,), (40,), (40,)), ((30,), (40,), (0,)), ((30,), (), (0,))],
)
def test_a_draft_model_is_never_short_beyond_its_own_length(own, target, expected):
    assert LongRope(*own).beside(LongRope(*target), context=100) == LongRope(*expected)


@pytest.mark.parametrize("guesser", ["model", "head"])
def test_an_isolated_request_repeats_whatever_its_company(model, tmp_path, guesser):
    rows = [dict.fromkeys(b"ab", 0.49)] * 3
    path = model if guesser == "model" else write_constant_head(tmp_path, model, rows)
    options = {"batch_size": 4, "cache_prompt": True, "logit_bias": dict.fromkeys(b"ab", 50), **SHARED}
    predictor = load(model, "auto", "rejection", draft_model_name_or_path=str(path), **options)
    together = predictor.generate(PROMPTS, seed=7)
    assert total(together, "accepted") > 3
    alone = [predictor.generate([prompt], seed=7, cache_prompt=False)[0] for prompt in PROMPTS]
    assert answers(together) == answers(alone)


@pytest.mark.parametrize(("first", "length"), [(30, L), (30, L + 1), (30, L + 9), (L, L + 2), (L + 1, L + 3)])
def test_forced_logits_are_those_of_each_text(model, next_logits, first, length):
    tokens = list(TEXT[:length].encode())
    runs = [(own, rows.numpy()) for own, rows in forced_logits(engine_of(load(model)).runner, tokens, first)]
    assert [position for own, _ in runs for position in own] == list(range(first, length))
    ours = np.concatenate([*(rows[:-1] for _, rows in runs), runs[-1][1][-1:]])
    theirs = [next_logits(*tokens[:count]).numpy() for count in range(first, length + 1)]
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize("length", [L, L + 1])
def test_the_checks_see_the_rows_of_generation(model, next_logits, length):
    runner, tokens = engine_of(load(model)).runner, list(TEXT[:length].encode())
    with cached(runner, tokens) as context:
        np.testing.assert_allclose(context.logits(NO_DRAFT).numpy()[0], next_logits(*tokens), atol=1e-4)
    assert check_rows(runner, tokens, TREE).status == "ok"
