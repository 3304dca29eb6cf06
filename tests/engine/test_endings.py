"""An answer ends in the same place wherever the steps fall."""

import pytest

from tests.internals import block_bytes, is_idle, poison_cache
from tests.scripted import Oracle, TreeOracle, answers, load, write_markov_model, write_reciter
from tests.tiny_model import END_TOKEN_IDS

STRATEGIES = ["exact", "top1", "topp_window"]


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("end", END_TOKEN_IDS)
def test_an_end_token_inside_a_draft_ends_the_answer(tmp_path, strategy, end):
    model = write_reciter(tmp_path, [*b"abcdefg", end, *b"stuvwxyz"])
    prompts = list("abcdef")
    endless = load(model).generate(prompts, ignore_eos=True, max_length=10)
    assert all(len(result.token_ids) == 10 for result in endless)
    results = load(model, Oracle(prompts, endless, 7), strategy).generate(prompts)
    for index, result in enumerate(results):
        text = "bcdefg"[index:]
        assert (result.text, result.token_ids, result.finish_reason) == (text, [*text.encode(), end], "stop")
        assert (result.stats.steps, result.stats.accepted) == (2, len(text))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_length_limit_is_exact(tmp_path, strategy):
    alphabet = "abcdefghijklmnopqrstuvwxyz"
    model = write_reciter(tmp_path, alphabet)
    predictor = load(model, Oracle(["a"], load(model).generate(["a"]), 6), strategy)
    for limit in range(1, 21):
        (result,) = predictor.generate(["a"], max_length=limit)
        assert (result.text, result.finish_reason) == (alphabet[1 : limit + 1], "length")
        assert len(result.token_ids) == len(result.logprobs) == limit


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_min_length_bans_end_tokens_in_each_draft_row(tmp_path, strategy):
    model = write_markov_model(tmp_path, {"a": {256: 0.5, 258: 0.4, "a": 0.1}})
    for least in range(7):
        shared = {"min_length": least, "temperature": 0}
        for drafted_least in (1, least, 9):
            guess = load(model, temperature=0, min_length=drafted_least).generate(["a"])
            predictor = load(model, Oracle(["a"], guess, 4), strategy, speculate_verify_window=5, **shared)
            assert predictor.generate(["a"])[0].token_ids == [97] * least + [256]


@pytest.mark.parametrize("length", range(1, 9))
def test_a_stop_string_is_found_however_steps_split_it(tmp_path, length):
    model = write_reciter(tmp_path, "abcdefghijklmnop")
    predictor = load(model, Oracle(["a"], load(model).generate(["a"]), length), "exact")
    stream = predictor.stream_predict("a", stop=["cdX", "fghi"])
    assert "".join(stream) == stream.result.text == "bcde"
    assert (bytes(stream.result.token_ids), stream.result.finish_reason) == (b"bcdefghi", "stop")
    assert stream.result.stats.accepted <= 8 - 1
    assert predictor.generate(["a"], stop=["fghi"], max_length=8)[0].finish_reason == "stop"
    assert predictor.predict(["a"], stop=["fghi"], max_length=7) == ["bcdefgh"]


@pytest.mark.parametrize("length", range(1, 6))
def test_characters_split_across_steps_stream_whole(tmp_path, length):
    text = "é中😀!"
    model = write_reciter(tmp_path, [*f"a{text}".encode(), 256])
    predictor = load(model, Oracle(["a"], load(model).generate(["a"]), length), "exact")
    assert list(predictor.stream_predict("a")) == list(text)
    for limit in range(1, 10):
        stream = predictor.stream_predict("a", max_length=limit)
        assert "".join(stream) == stream.result.text == text.encode()[:limit].decode(errors="replace")


@pytest.mark.parametrize("kind", [Oracle, TreeOracle])
def test_an_answer_may_end_on_the_last_slot_of_the_cache(tiny_model, kind):
    shared = {"temperature": 0, "ignore_eos": True, "max_length": 100}
    baseline = load(tiny_model, total_max_length=32, **shared)
    for prompt in ("a", "abcdefg", "z" * 29, "z" * 31):
        plain = baseline.generate([prompt])
        memory = 2 * block_bytes(baseline)
        predictor = load(tiny_model, kind([prompt], plain, 9), "exact", kv_cache_memory=memory, **shared)
        poison_cache(predictor)
        assert answers(predictor.generate([prompt])) == answers(plain)
        assert len(plain[0].token_ids) == 32 - len(prompt)
        assert is_idle(predictor)
