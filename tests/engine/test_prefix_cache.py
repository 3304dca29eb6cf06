"""Reusing earlier keys and values saves prefill, and changes no bit of an answer."""

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.internals import block_bytes, is_idle, poison_cache, record_passes
from tests.scripted import TreeOracle, answers, load

TEXT = "the cat sat on the mat; " * 4
SHARED = {"seed": 4, "ignore_eos": True, "max_length": 12}


def fed(passes):
    count = sum(len(feed.tokens) for feeds in passes for feed in feeds)
    passes.clear()
    return count


@pytest.mark.parametrize("common", [0, 1, 15, 16, 17, 32, 95, 96])
def test_only_what_is_new_is_prefilled(tiny_model, common):
    predictor, prompt = load(tiny_model, cache_prompt=True, **SHARED), TEXT[:common] + "!?"
    poison_cache(predictor)
    predictor.generate([TEXT], max_length=1)
    passes = record_passes(predictor)
    assert answers(predictor.generate([prompt])) == answers(load(tiny_model, **SHARED).generate([prompt]))
    assert fed(passes) == len("!?") + SHARED["max_length"] - 1
    assert is_idle(predictor)


def test_the_next_turn_reuses_an_answer_that_came_from_trees(tiny_model):
    letters = SHARED | {
        "logit_bias": dict.fromkeys(b"abcdefgh", 50)
    }  # so that the answer reads back the same
    baseline = load(tiny_model, **letters)
    (first,) = baseline.generate([TEXT])
    prompts = [TEXT, TEXT + first.text + "more"]
    plain = [first, *baseline.generate(prompts[1:])]
    predictor = load(tiny_model, TreeOracle(prompts, plain, 4), "exact", cache_prompt=True, **letters)
    assert predictor.generate([TEXT])[0].stats.accepted > 5
    passes = record_passes(predictor)
    assert answers(predictor.generate(prompts[1:])) == answers(plain[1:])
    assert len(passes[0][0].tokens) <= 1 + len("more")


def test_a_request_that_opts_out_neither_reads_nor_leaves_a_prefix(tiny_model):
    predictor = load(tiny_model, max_length=1)
    passes, counts = record_passes(predictor), []
    for choice in (False, True, False, True):
        predictor.generate([TEXT], cache_prompt=choice)
        counts.append(fed(passes))
    assert counts == [96, 96, 96, 1]


def test_a_running_request_shares_its_full_blocks(tiny_model):
    predictor = load(tiny_model, cache_prompt=True, batch_size=2, **SHARED)
    running = predictor.stream_predict(TEXT + "abc")
    next(running)
    passes = record_passes(predictor)
    assert answers(predictor.generate([TEXT + "abd"])) == answers(
        load(tiny_model, **SHARED).generate([TEXT + "abd"])
    )
    assert [feed.start for feed in passes[0]][1] == 96
    running.close()
    assert is_idle(predictor)


@settings(derandomize=True, max_examples=20, deadline=None, database=None, phases=[Phase.generate])
@given(
    parts=st.lists(
        st.tuples(st.integers(0, 70), st.text("ab", min_size=1, max_size=20)), min_size=4, max_size=14
    ),
    blocks=st.integers(7, 14),
    batch_size=st.integers(1, 5),
    chunk=st.integers(5, 90),
)
def test_any_sharing_eviction_and_preemption_equals_plain(tiny_model, parts, blocks, batch_size, chunk):
    prompts, baseline = [TEXT[:length] + tail for length, tail in parts], load(tiny_model, **SHARED)
    options = {"batch_size": batch_size, "prefill_chunk_size": chunk, "cache_prompt": True, **SHARED}
    predictor = load(tiny_model, "auto", kv_cache_memory=blocks * block_bytes(baseline), **options)
    poison_cache(predictor)
    expected = answers(baseline.generate(prompts))
    for _ in range(2):
        assert answers(predictor.generate(prompts)) == expected
        assert is_idle(predictor)
