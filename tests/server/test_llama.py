"""llama.cpp's routes, and /metrics."""

import json
from contextlib import closing

import pytest

from benchmarks.server.process import wait_until
from predictor import Draft, Step
from predictor.server.prediction import Prediction
from tests.server.conftest import CONTEXT

LLAMA = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "penalty_window": 64}
PROMPT = "the cat sat on the mat; " * 4


def test_completion_has_llamas_defaults_and_order(server, solo):
    body = {"prompt": PROMPT, "seed": 1, "n_predict": 200, "ignore_eos": True, "repeat_penalty": 1.3}
    reply = server.json("/completion", body | {"return_tokens": True})
    settings = LLAMA | {"seed": 1, "max_length": 200, "ignore_eos": True, "repetition_penalty": 1.3}
    last, first = (solo(PROMPT, temperature_last=is_last, **settings) for is_last in (True, False))
    assert reply["tokens"] == last.token_ids != first.token_ids
    assert (reply["content"], reply["prompt"], reply["stop"]) == (last.text, PROMPT, True)
    assert (reply["tokens_predicted"], reply["tokens_evaluated"]) == (200, len(PROMPT))
    assert (reply["stop_type"], reply["truncated"]) == ("limit", False)
    timings = reply["timings"]
    assert timings["predicted_n"] == 200
    assert timings["predicted_per_second"] == pytest.approx(200_000 / timings["predicted_ms"])
    assert timings["draft_n"] >= timings["draft_n_accepted"] > 0

    echoed = server.json("/completion", reply["generation_settings"] | {"prompt": PROMPT})
    assert (echoed["content"], echoed["tokens"]) == (last.text, [])
    order = ["penalties", "dry", "temperature", "top_k", "min_p", "top_p"]
    assert server.json("/completion", body | {"samplers": order})["content"] == first.text


def test_a_stream_ends_with_stop(server):
    body = {"prompt": [97, "bc"], "seed": 2, "n_predict": 20, "n_probs": 2, "return_tokens": True}
    whole = server.json("/completion", body)
    *events, last = server.json("/completion", body | {"stream": True})
    assert [event["stop"] for event in (*events, last)] == [False] * len(events) + [True]
    for name in ("content", "tokens", "completion_probabilities"):
        assert [item for event in events for item in event[name]] == list(whole[name])
    assert (last["content"], last["tokens_predicted"]) == ("", whole["tokens_predicted"])
    assert b"[DONE]" not in server.fetch("/completion", body | {"stream": True}).data


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({"logit_bias": [[256, 100]]}, ("", "eos", "", False)),
        ({"logit_bias": [["a", 100], ["b", 200], [98, False]], "stop": ["aaa"]}, ("", "word", "aaa", False)),
        ({"logit_bias": {"97": 100}, "n_predict": 0}, ("a", "limit", "", False)),
        ({"logit_bias": {"97": 100}, "n_predict": 2, "src_length": 3}, ("aa", "limit", "", True)),
        (
            {"logit_bias": {"97": 100}, "n_predict": -1, "prompt": [1] * (CONTEXT - 2)},
            ("aa", "limit", "", True),
        ),
    ],
)
def test_endings(server, fields, ending):
    reply = server.json("/completion", {"prompt": PROMPT, "seed": -1} | fields)
    assert (reply["content"], reply["stop_type"], reply["stopping_word"], reply["truncated"]) == ending


def test_draft_counts_come_only_with_drafts(server):
    body = {"prompt": "aaaaaaaa", "logit_bias": {"97": 100}, "n_predict": 21}

    def drafted(**fields):
        timings = server.json("/completion", body | {"speculative": fields})["timings"]
        return timings.get("draft_n"), timings.get("draft_n_accepted")

    assert drafted(n_max=1) == (10, 10)
    assert drafted(n_max=4)[1] > 10
    assert drafted(n_max=0) == drafted(n_max=2, n_min=3) == drafted(p_min=1) == (None, None)


def test_a_prompt_beyond_the_context(server):
    error = json.loads(server.fetch("/completion", {"prompt": "a" * CONTEXT}).data)["error"]
    assert (error["code"], error["type"], error["param"]) == (400, "exceed_context_size_error", "prompt")


def test_tokenize_and_back(server):
    text = "<|start|>é" + "long " * 4000  # too long for the event loop
    tokens = server.json("/tokenize", {"content": text})["tokens"]
    assert tokens == [257, *text.removeprefix("<|start|>").encode()]
    assert server.json("/detokenize", {"tokens": tokens}) == {"content": text}
    pieces = server.json("/tokenize", {"content": text[:11], "with_pieces": True})["tokens"]
    assert [piece["piece"] for piece in pieces] == ["<|start|>", [0xC3], [0xA9], "l"]
    assert server.fetch("/detokenize", {"tokens": [260]}).status == 400
    assert server.fetch("/tokenize", {"content": "a" * (2**20 + 1)}).status == 400


def test_health_props_and_idle_slots(server):
    assert server.json("/health") == {"status": "ok"}
    props = server.json("/props")
    assert (props["total_slots"], props["default_generation_settings"]["n_ctx"]) == (4, CONTEXT)
    assert props["default_generation_settings"]["params"]["top_k"] == 40
    server.settled()
    slots = [(s["id"], s["n_ctx"], s["is_processing"], s["speculative"]) for s in server.json("/slots")]
    assert slots == [(number, CONTEXT, False, True) for number in range(4)]
    assert [server.fetch(path).status for path in ("/docs", "/openapi.json", "/completion")] == [
        404,
        200,
        405,
    ]


def test_metrics_count_what_replies_report(server):
    before = server.settled()
    body = {"prompt": PROMPT, "n_predict": 30, "logit_bias": {"97": 100}}
    timings = [server.json("/completion", body)["timings"] for _ in range(2)]
    after = server.settled()
    for metric, names in {
        "prompt_tokens_total": ("prompt_n", "cache_n"),
        "cached_tokens_total": ("cache_n",),
        "generated_tokens_total": ("predicted_n",),
        "drafted_tokens_total": ("draft_n",),
        "accepted_tokens_total": ("draft_n_accepted",),
    }.items():
        assert after[metric] - before[metric] == sum(t[name] for t in timings for name in names) > 0
    count = "time_to_first_token_seconds_count"
    assert after[count] - before[count] == 2
    assert after["kv_cache_used_blocks"] == 0 < after["kv_cache_kept_blocks"] <= after["kv_cache_blocks"]
    assert after["kv_cache_blocks"] == server.json("/props")["total_slots"] * CONTEXT // 16


def test_a_long_prefill_is_interleaved_with_a_stream(server):
    body = {"prompt": ["a", "b" * 2560], "n_predict": 30, "ignore_eos": True, "cache_prompt": False}
    order = [e["index"] for e in server.json("/completion", body | {"stream": True, "speculative.n_max": 0})]
    assert order.index(1) >= 2560 // 256


def test_a_request_does_not_wait_for_all_of_anothers_choices(server):
    before = server.settled()["generated_tokens_total"]
    with closing(server.send("/completion", {"prompt": "a", "n": 128, "n_predict": 200, "ignore_eos": True})):
        wait_until(lambda: server.metrics()["requests_waiting"])
        server.json("/completion", {"prompt": "b", "n_predict": 1})
        assert server.metrics()["generated_tokens_total"] - before < 64 * 200
    server.settled()


@pytest.mark.parametrize("cache_prompt", [True, False])
def test_choices_share_one_prefill(server, cache_prompt):
    prompt = f"{cache_prompt}".ljust(600, "x")
    body = {"prompt": prompt, "n": 6, "n_predict": 3, "cache_prompt": cache_prompt}
    assert [reply["timings"]["prompt_n"] for reply in server.json("/completion", body)] == [600] + [1] * 5


def test_a_prediction_is_credited_by_its_tokens():
    draft = Draft(
        [2, 3, 9, 4, 7], [-1, 0, 0, 2, 2], sources=["memory", "prompt", "memory", *["reference"] * 2]
    )
    step = Step(draft=draft, path=[0, 2], tokens=[2, 9, 5], rows=None)
    # 2 follows 1 in the prediction, and 3 follows 2. 4 was copied from it, but 7 from another reference.
    assert Prediction([[1, 2, 3, 4]]).count(step, last_token=1) == (1, 2)
    assert Prediction([[1, 2, 3, 4]]).count(step, last_token=8) == (0, 2)


def test_a_request_gives_its_verifier_options(server):
    def drafted_share(options):
        body = {"prompt": PROMPT, "n_predict": 60, "seed": 1, "ignore_eos": True, "cache_salt": str(options)}
        timings = server.json("/completion", body | {"speculate_verify_strategy": "tilt"} | options)[
            "timings"
        ]
        return timings["draft_n_accepted"] / timings["predicted_n"]

    assert drafted_share({"speculate_verify_options": {"strength": 20}}) > drafted_share({}) + 0.1
    reply = server.fetch("/completion", {"prompt": "a", "speculate_verify_options": {"x": 1}})
    assert (reply.status, json.loads(reply.data)["error"]["param"]) == (400, "speculate_verify_options")
