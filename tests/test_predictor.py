import gc
from concurrent.futures import ThreadPoolExecutor

import pytest

from predictor import Drafter, ModelArgument, PredictorError, create_predictor
from predictor.engine.identity import answer_identity
from predictor.predictor import pipeline_of
from predictor.verifiers.exact import Exact
from tests.internals import block_bytes, is_idle, record_passes
from tests.scripted import PROMPTS, Once, answers, load, write_reciter
from tests.tiny_model import write_tiny_model

NGRAM = "inference_with_reference"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_reciter(tmp_path_factory.mktemp("reciter"), [*b"abcdefghij", 256])


def test_predict_returns_texts_and_tokens_in_input_order(model):
    predictor = load(model, batch_size=3)
    assert predictor.predict(iter("ahf")) == ["bcdefghij", "ij", "ghij"]
    assert predictor.predict("h", return_tokens=True) == (["ij"], [[105, 106, 256]])
    assert predictor.predict([]) == []


@pytest.mark.parametrize("arguments", ["a/model", "", {"max_length": 3}, ModelArgument()])
def test_arguments_of_another_type_are_refused(arguments):
    with pytest.raises(PredictorError, match="give PredictorArgument"):
        create_predictor(arguments)


def test_settings_in_the_place_of_return_tokens_are_refused(model):
    with pytest.raises(PredictorError, match="as keywords"):
        load(model).predict(["a"], {"max_length": 2})


def test_no_speculation_leaves_the_draft_model_and_the_memory_alone(model, tmp_path):
    paths = {"draft_model_name_or_path": tmp_path / "missing", "draft_memory": tmp_path / "memory"}
    assert load(model, "none", **paths).predict(["h"]) == ["ij"]
    assert not any(tmp_path.iterdir())


def test_a_string_is_one_message_from_the_user(tiny_model):
    predictor, messages = load(tiny_model, chat_template=None, seed=0), [{"role": "user", "content": "hi"}]
    assert predictor.predict(["hi"]) == predictor.predict([messages]) == predictor.predict(messages)


def test_a_bad_prompt_gets_an_error_and_the_rest_go_on(model):
    predictor = load(model, total_max_length=8, batch_size=2)
    results = predictor.generate(["a" * 8, "h", 7, "", "a" * 7])
    assert [r.finish_reason for r in results] == ["error", "stop", "error", "error", "length"]
    assert "8 tokens" in results[0].error
    assert results[4].text == "b"
    with pytest.raises(PredictorError, match=r"prompt 1: .*src_length"):
        predictor.predict(["a", "a" * 8, "a"])
    assert is_idle(predictor)
    (cut,) = predictor.generate(["a" * 20 + "h"], src_length=3)
    assert (cut.text, cut.prompt_was_cut, cut.stats.prompt_tokens) == ("ij", True, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompts": {"src": "a"}}, "must be a list"),
        ({"prompts": None}, "must be a list"),
        ({"each": [{}, {}]}, "one mapping for each"),
        ({"each": {"seed": 1}}, "one mapping for each"),
        ({"each": [5]}, "one mapping for each"),
        ({"each": iter([{}])}, "one mapping for each"),
        ({"first_index": "1"}, "first_index"),
        ({"first_index": -1}, "first_index"),
        ({"temprature": 1}, "temperature"),
        ({"top_p": 2}, "top_p"),
    ],
)
def test_a_bad_call_is_refused(model, arguments, message):
    with pytest.raises(PredictorError, match=message):
        load(model).generate(**{"prompts": ["a"]} | arguments)


def test_a_token_that_the_model_lacks_is_an_error(tmp_path):
    predictor = load(write_tiny_model(tmp_path, vocab_size=257, eos_token_id=256), chat_template=None)
    assert "has no token 258" in predictor.generate(["a"])[0].error


def test_a_small_cache_says_what_it_limits(model):
    with pytest.raises(PredictorError, match="raise kv_cache_memory"):
        load(model, kv_cache_memory=100)
    predictor = load(model, kv_cache_memory=block_bytes(load(model)))
    assert "context 16 (limited by kv_cache_memory)" in predictor.describe()
    assert "raise kv_cache_memory" in predictor.generate(["a" * 16])[0].error


def test_closing_or_dropping_a_stream_cancels_it(model):
    drafter, released = Once(), []
    drafter.release = released.append
    predictor = load(model, drafter)
    passes, stream = record_passes(predictor), predictor.stream_predict("a")
    assert next(stream) == "b"
    assert not is_idle(predictor)
    stream.close()
    assert (is_idle(predictor), list(stream), len(passes), len(released)) == (True, [], 1, 1)
    with pytest.raises(PredictorError, match="has not ended"):
        _ = stream.result
    assert next(predictor.stream_predict("c")) == "d"
    gc.collect()
    assert (is_idle(predictor), len(released)) == (True, 2)


def test_closing_generate_each_cancels_the_rest(model):
    predictor = load(model, batch_size=2)
    results = predictor.generate_each(list("haaaa"))
    assert next(results).text == "ij"
    results.close()
    assert is_idle(predictor)


@pytest.mark.parametrize("batch_size", [1, 2])
def test_two_streams_interleave(model, batch_size):
    predictor = load(model, NGRAM, batch_size=batch_size, max_length=5)
    pairs = list(zip(predictor.stream_predict("a"), predictor.stream_predict("efghie"), strict=True))
    assert pairs == list(zip("bcdef", "fghij", strict=True))
    assert is_idle(predictor)


def test_threads_may_share_a_predictor(tiny_model):
    predictor = load(tiny_model, NGRAM, "exact", batch_size=3, seed=1)
    expected = [answers(predictor.generate([prompt])) for prompt in PROMPTS]
    with ThreadPoolExecutor(5) as pool:
        assert (
            list(pool.map(lambda prompt: answers(predictor.generate([prompt])), PROMPTS * 4)) == expected * 4
        )
    assert is_idle(predictor)


@pytest.mark.parametrize(
    ("method", "strategy", "options", "ending"),
    [
        ("none", None, {}, "1 thread); no speculation"),
        (NGRAM, None, {}, "exact (lossless: the text of plain decoding)"),
        (NGRAM, "top1", {"temperature": 0}, "top1 (lossless: the text of plain decoding)"),
        (NGRAM, "top1", {"top_k": 1}, "top1 (lossless: the text of plain decoding)"),
        (
            NGRAM,
            None,
            {"speculate_verify_window": 2, "top_p": 0},
            "top1 (lossless: the text of plain decoding)",
        ),
        (NGRAM, "top1", {}, "top1 (lossy: it may change the text)"),
        (NGRAM, None, {"speculate_verify_window": 2}, "topp_window (lossy: it may change the text)"),
        (NGRAM, None, {"speculate_max_candidate_len": 5}, "topp_window (lossy: it may change the text)"),
        ("auto", None, {"speculate_verify_window": 2}, "exact (lossless: the text of plain decoding)"),
        (
            NGRAM,
            "topp_window",
            {"speculate_max_draft_token_num": 2},
            "can't fire: it needs speculate_max_draft_token_num > 2",
        ),
        (Once, None, {}, "Once verified by exact (lossless: the text of plain decoding)"),
    ],
)
def test_the_start_up_line(model, method, strategy, options, ending):
    line = load(model, method, strategy, **options).describe()
    assert line.endswith(ending)
    assert "float32, context 512" in line
    assert "\n" not in line


def test_the_environment_may_ask_for_top1(model, monkeypatch):
    monkeypatch.setenv("SPECULATE_VERIFY_USE_TOPK", "1")
    assert "verified by top1" in load(model, NGRAM).describe()


def test_the_answer_identity_holds_only_what_changes_answers(model):
    plain = answer_identity(pipeline_of(load(model)))
    assert answer_identity(pipeline_of(load(model, NGRAM, "exact", batch_size=4, num_threads=2))) == plain
    others = [
        load(model, dtype="float16"),
        load(model, NGRAM, "top1"),
        load(model, NGRAM, "topp_window"),
        load(model, NGRAM, "topp_window", speculate_verify_window=3),
    ]
    assert len({str(plain), *(str(answer_identity(pipeline_of(other))) for other in others)}) == 5


def test_a_verifier_that_fails_on_one_stream_leaves_the_other_in_step(model):
    class Follower(Drafter):
        def __init__(self):
            self.seen = {}

        def propose(self, request, limit):
            return [request.tokens[-1] + 1]

        def observe(self, request, step):
            self.seen.setdefault(request.tokens[0], []).extend(step.tokens)

    class FailsAfterG(Exact):
        def verify(self, draft, rows, request):
            if request.tokens == [*b"fg"]:
                raise ValueError("no")
            return super().verify(draft, rows, request)

    drafter = Follower()
    predictor = load(model, drafter, FailsAfterG(), batch_size=2)
    healthy = predictor.stream_predict("a")
    assert next(healthy) == "b"
    with pytest.raises(PredictorError, match="FailsAfterG failed"):
        predictor.predict(["f"])
    assert "".join(healthy) == "cdefghij"
    assert drafter.seen[ord("a")] == healthy.result.token_ids
    assert is_idle(predictor)
