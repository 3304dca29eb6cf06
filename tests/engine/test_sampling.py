from collections import Counter
from itertools import product

import pytest
from scipy import stats

from tests.internals import block_bytes, is_idle, record_passes
from tests.scripted import PROMPTS, Once, answers, load, write_markov_model

TOY = {
    "a": {"a": 0.5, "b": 0.3, "c": 0.2},
    "b": {"a": 0.2, "b": 0.2, "c": 0.6},
    "c": {"a": 0.3, "b": 0.45, "c": 0.25},
}
THRESHOLD = "INFER_WITH_REFERENCE_TOKENUM_THRESHOLD"


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return write_markov_model(tmp_path_factory.mktemp("toy"), TOY)


@pytest.mark.no_cover
@pytest.mark.parametrize(("strategy", "is_fair"), [("exact", True), ("top1", False), ("topp_window", False)])
def test_only_a_lossy_strategy_skews_the_distribution(toy, strategy, is_fair):
    predictor = load(toy, Once(b"a"), strategy, seed=0, temperature=1, top_p=1, max_length=3, batch_size=64)
    counts = Counter(predictor.predict(["a"] * 1500))
    texts = list(product("abc", repeat=3))
    expected = [1500 * TOY["a"][x] * TOY[x][y] * TOY[y][z] for x, y, z in texts]
    pvalue = stats.chisquare([counts["".join(text)] for text in texts], expected).pvalue
    assert pvalue > 0.01 if is_fair else pvalue < 1e-9


@pytest.mark.no_cover
@pytest.mark.parametrize("strategy", ["top1", "topp_window"])
@pytest.mark.parametrize("threshold", [4, 9, 128])
def test_lossy_text_depends_on_the_request_alone(toy, monkeypatch, strategy, threshold):
    monkeypatch.setenv(THRESHOLD, str(threshold))
    prompts = ["abcabc", "ccbaab", "abacbc" * 4, "b", "cab"]
    shared = {"seed": 2, "top_p": 1, "max_length": 60, "speculate_max_draft_token_num": 6}
    alone = load(toy, "inference_with_reference", strategy, **shared)
    expected = answers(alone.generate(prompts))
    assert expected != answers(load(toy, **shared).generate(prompts))
    for options in [{}, {"prefill_chunk_size": 3}, {"kv_cache_memory": 7 * block_bytes(alone)}]:
        crowded = load(toy, "inference_with_reference", strategy, batch_size=5, **shared, **options)
        passes = record_passes(crowded)
        assert answers(crowded.generate(prompts)) == expected
        assert max(sum(1 + len(f.draft) for f in feeds if f.draft) for feeds in passes) <= threshold
        assert is_idle(crowded)
    assert sum(feed.start == 0 for feeds in passes for feed in feeds) > len(prompts), "none was preempted"


def test_greedy_seeded_and_unseeded_requests_share_a_batch(tiny_model):
    each = [{"temperature": 0}, {"seed": 1}, {}, {"seed": 1, "top_k": 4, "presence_penalty": 1}, {"seed": 2}]
    predictor = load(tiny_model, "inference_with_reference", "exact", batch_size=5, ignore_eos=True)
    together, alone = answers(predictor.generate(PROMPTS, each)), load(tiny_model, ignore_eos=True)
    for prompt, own, answer in zip(PROMPTS, each, together, strict=True):
        assert (answers(alone.generate([prompt], **own)) == [answer]) == bool(own)


def test_a_shared_seed_gives_each_index_its_own_repeatable_text(tiny_model):
    predictor = load(tiny_model, seed=9)
    results = answers(predictor.generate(["a"] * 4))
    assert len({tuple(ids) for ids, *_ in results}) == 4
    assert answers(predictor.generate(["a"] * 2, first_index=2)) == results[2:]
    assert "".join(predictor.stream_predict("a")) == results[0][2]
    assert answers(load(tiny_model, seed=10).generate(["a"])) != results[:1]
