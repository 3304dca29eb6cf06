"""OpenAI's routes, through its own client."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from predictor.ops.noise import derive
from tests.server.conftest import CONTEXT

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "héllo wörld"}]
# Only letters come out, so that an answer's text has the very tokens of the answer.
LETTERS = dict.fromkeys(range(ord("a"), ord("z") + 1), 100)


def chat(server, messages=MESSAGES, **fields):
    return server.client.chat.completions.create(
        model="any", messages=messages, **{"max_tokens": 24} | fields
    )


def complete(server, prompt, **fields):
    return server.client.completions.create(model="any", prompt=prompt, **{"max_tokens": 24} | fields)


def test_models(server, model):
    assert [entry.id for entry in server.client.models.list()] == [str(model)]
    assert server.client.models.retrieve(str(model)).id == str(model)
    with pytest.raises(openai.NotFoundError, match=model.name):
        server.client.models.retrieve("another")


def test_a_base_url_needs_no_v1_and_a_missing_route_says_so(server, model):
    bare = SimpleNamespace(client=server.client.with_options(base_url=server.url))
    assert chat(bare, seed=1).choices == chat(server, seed=1).choices
    assert complete(bare, "a", seed=1).choices == complete(server, "a", seed=1).choices
    assert bare.client.models.list().data == [bare.client.models.retrieve(str(model))]
    with pytest.raises(openai.NotFoundError, match="has no route /v1/embeddings"):
        server.client.embeddings.create(model="any", input="a")


@pytest.mark.parametrize("length", [CONTEXT, 100 * CONTEXT])
def test_clients_know_an_overflow_by_its_words(server, length):
    with pytest.raises(
        openai.BadRequestError, match=r"prompt is too long.*this model's maximum context length is"
    ):
        chat(server, [{"role": "user", "content": "a" * length}])


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"max_new_tokens": 3}, "aaa"),
        ({"stop_sequences": ["aa"]}, ""),
        ({"stop_token_ids": [97], "ignore_eos": True}, ""),
        ({"stop_token_ids": [97], "min_tokens": 4}, "aaa"),
        ({"stop": ["a"], "min_tokens": 12}, "a" * 11),
    ],
    ids=str,
)
def test_fields_that_end_an_answer(server, fields, text):
    reply = complete(server, "b", max_tokens=None, logit_bias={"97": 100}, extra_body=fields)
    assert reply.choices[0].text == text
    assert reply.usage.completion_tokens >= fields.get("min_tokens", 0)


@pytest.mark.parametrize(
    "fields",
    [
        {"seed": 1},
        {"temperature": 0},
        {"seed": 2, "temperature": 0.5, "top_p": 0.6},
        {"seed": 3, "presence_penalty": 1.5, "frequency_penalty": 2, "logit_bias": {"97": 6, "98": 5}},
        {"seed": 4, "stop": ["e", "q"], "logit_bias": LETTERS},
    ],
    ids=lambda fields: "-".join(fields),
)
def test_answers_equal_the_python_api(server, solo, fields):
    expected, reply = solo(MESSAGES, **fields), chat(server, **fields)
    ChatCompletion.model_validate(reply.to_dict(), strict=True)
    (choice,), usage = reply.choices, reply.usage
    assert (choice.message.content, choice.finish_reason) == (expected.text, expected.finish_reason)
    assert (usage.prompt_tokens, usage.completion_tokens) == (
        expected.stats.prompt_tokens,
        len(expected.token_ids),
    )
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens

    *chunks, last = chat(server, stream=True, stream_options={"include_usage": True}, **fields)
    for chunk in (*chunks, last):
        ChatCompletionChunk.model_validate(chunk.to_dict(), strict=True)
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text
    assert [c.choices[0].finish_reason for c in chunks] == [None] * (len(chunks) - 1) + [
        expected.finish_reason
    ]
    assert (last.choices, last.usage.total_tokens) == ([], usage.total_tokens)

    raw = solo("abc abc", **fields).text
    assert complete(server, "abc abc", **fields).choices[0].text == raw
    assert "".join(c.choices[0].text for c in complete(server, "abc abc", stream=True, **fields)) == raw


def test_a_stream_ends_with_done(server):
    response = server.fetch("/v1/completions", {"prompt": "a", "max_tokens": 2, "stream": True})
    assert response.headers["content-type"] == "text/event-stream"
    assert response.data.endswith(b"}\n\ndata: [DONE]\n\n")


def test_choices_derive_their_seeds(server, solo):
    seeds = [7, derive(7, 1) >> 1, derive(7, 2) >> 1]
    expected = [solo(prompt, seed=seed) for prompt in ("ab", "cde") for seed in seeds]
    assert len({result.text for result in expected}) == 6
    reply = complete(server, ["ab", "cde"], n=3, seed=7)
    Completion.model_validate(reply.to_dict(), strict=True)
    assert [(c.index, c.text) for c in reply.choices] == list(enumerate(r.text for r in expected))
    assert reply.usage.prompt_tokens == 5
    assert reply.usage.completion_tokens == sum(len(result.token_ids) for result in expected)
    streamed = [""] * 6
    for chunk in complete(server, [[97, 98], [99, 100, 101]], n=3, seed=7, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == [result.text for result in expected]


def test_unseeded_choices_differ(server):
    assert len({c.message.content for c in chat(server, n=3, logit_bias=LETTERS).choices}) == 3


def test_logprobs(server, solo):
    expected = solo(MESSAGES, temperature=0)
    fields = {"temperature": 0, "logprobs": True, "top_logprobs": 3}
    reply = chat(server, **fields)
    ChatCompletion.model_validate(reply.to_dict(), strict=True)
    entries = reply.choices[0].logprobs.content
    assert [entry.logprob for entry in entries] == expected.logprobs
    assert bytes(b for entry in entries for b in entry.bytes).decode(errors="replace") == expected.text
    for entry in entries:
        tops = [other.logprob for other in entry.top_logprobs]
        assert (len(tops), tops[0], tops) == (3, entry.logprob, sorted(tops, reverse=True))
    chunks = [chunk.choices[0].logprobs for chunk in chat(server, stream=True, **fields)]
    assert [entry for logprobs in chunks if logprobs for entry in logprobs.content] == entries


def test_logprobs_of_a_completion(server, solo):
    expected = solo("abc", seed=1, logit_bias=LETTERS)
    logprobs = complete(server, "abc", seed=1, logit_bias=LETTERS, logprobs=2).choices[0].logprobs
    assert (logprobs.tokens, logprobs.token_logprobs) == (list(expected.text), expected.logprobs)
    assert logprobs.text_offset == list(range(24))
    for token, logprob, top in zip(logprobs.tokens, expected.logprobs, logprobs.top_logprobs, strict=True):
        assert top[token] == logprob
        assert len(top) in (2, 3)


def test_output_goes_up_to_the_context(server):
    reply = complete(server, [97] * (CONTEXT - 1100), max_tokens=None, logit_bias=LETTERS)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (CONTEXT, "length")


def test_parts_and_harmless_fields_change_nothing(server):
    parts = [{"type": "text", "text": "héllo wörld"}]
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": parts, "name": "x"},
    ]
    harmless = {
        "tools": [],
        "tool_choice": "none",
        "response_format": {"type": "text"},
        "user": "u",
        "stop": "",
    }
    reply = chat(server, messages, seed=5, extra_body={"mirostat": 0, "for_another_server": 1}, **harmless)
    assert reply.choices[0].message.content == chat(server, seed=5).choices[0].message.content


def test_a_body_may_have_a_bom_and_crlf(server, solo):
    body = json.dumps({"prompt": "ab", "seed": 1, "max_tokens": 24.0}, indent=1).replace("\n", "\r\n")
    reply = json.loads(server.fetch("/v1/completions", body.encode("utf-8-sig")).data)
    assert reply["choices"][0]["text"] == solo("ab", seed=1).text


def test_predicted_outputs(server, solo):
    fields = {"seed": 11, "logit_bias": LETTERS}
    text = solo(MESSAGES, max_length=60, **fields).text

    def counts(prediction):
        given = {"prediction": {"type": "content", "content": prediction}} if prediction else {}
        reply = chat(server, max_tokens=60, extra_body={"cache_salt": "predicted"}, **given, **fields)
        assert reply.choices[0].message.content == text
        details = reply.usage.completion_tokens_details
        drafts = reply.timings.get("draft_n_accepted", 0)
        return details.accepted_prediction_tokens, details.rejected_prediction_tokens, drafts

    accepted, rejected, drafts = counts(text[:30] + "#####")
    assert 15 < accepted <= drafts
    assert rejected > 0
    counts(None)  # by now the drafter's memory proposes the answer too
    accepted, _, drafts = counts([{"type": "text", "text": text}])
    assert accepted == drafts > 30
    assert counts("0123456789")[:2] == counts(None)[:2] == (0, 0)


def test_the_next_turn_prefills_only_what_is_new(server):
    fields = {"seed": 1, "logit_bias": LETTERS, "logprobs": True}
    opening = [{"role": "user", "content": "a long opening " * 10}]
    first = chat(server, opening, **fields)
    turns = [*opening, first.choices[0].message.to_dict(), {"role": "user", "content": "go on"}]
    cached, fresh = (
        chat(server, turns, **fields),
        chat(server, turns, extra_body={"cache_prompt": False}, **fields),
    )
    assert cached.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1
    assert cached.timings["cache_n"] + cached.timings["prompt_n"] == cached.usage.prompt_tokens
    assert fresh.timings["cache_n"] == 0
    assert cached.choices == fresh.choices


def test_requests_with_their_own_speculation_share_a_batch(server, solo):
    rng = random.Random(0)
    extras = [
        {
            "speculative.n_max": rng.choice([0, 1, 6]),
            "speculative.n_min": rng.choice([0, 1]),
            "speculative.p_min": rng.choice([0, 0.2]),
            "speculate_verify_strategy": strategy,
            "speculate_verify_window": rng.choice([1, 2]),
        }
        for strategy in ["exact", "top1", "topp_window", "rejection"] * 4
    ]

    def answer(extra):
        return complete(server, "abcabcabc", seed=3, max_tokens=60, logit_bias=LETTERS, extra_body=extra)

    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(answer, extras))
    plain = solo("abcabcabc", seed=3, max_length=60, logit_bias=LETTERS).text
    for extra, reply in zip(extras, replies, strict=True):
        is_plain = extra["speculate_verify_strategy"] == "exact" or not extra["speculative.n_max"]
        assert reply.choices[0].text == (plain if is_plain else answer(extra).choices[0].text)
        assert reply.timings.get("draft_n", 0) <= extra["speculative.n_max"] * 60
    assert len({reply.choices[0].text for reply in replies}) > 1  # the lossy strategies took effect


def test_fastdeploy_names_are_our_verifiers(server):
    def answer(strategy, **options):
        extra = {"speculate_verify_strategy": strategy, "speculate_verify_options": options}
        reply = complete(server, "abcabcabc", seed=3, max_tokens=60, logit_bias=LETTERS, extra_body=extra)
        return reply.choices[0].text

    assert answer("TopP") == answer("topp_window")
    assert answer("greedy") == answer("relaxed", relaxed_topk=1) != answer("exact") == answer("target_match")


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
REFUSED = [
    ("tools", {"tools": [{"type": "custom", "custom": {"name": "f"}}]}),
    ("tool_choice", {"tool_choice": "required"}),
    (
        "response_format.json_schema",
        {"response_format": {"type": "json_schema", "json_schema": {"name": "x"}}},
    ),
    ("grammar", {"grammar": "root ::= a"}),
    ("json_schema", {"json_schema": {"type": "text"}}),
    ("bad_words", {"bad_words": ["a"]}),
    ("allowed_token_ids", {"allowed_token_ids": [5]}),
    ("include_stop_str_in_output", {"include_stop_str_in_output": True}),
    ("decode_strategy", {"decode_strategy": "block_confidence"}),
    ("decode_strategy", {"decode_strategy": "block_confidence", "stream": True}),
    ("confidence_measure", {"confidence_measure": "hunch"}),
    ("mask_token_id", {"mask_token_id": 5}),
    ("mirostat", {"mirostat": 3}),
    ("samplers", {"xtc_probability": 1, "samplers": ["penalties", "top_k", "top_p", "min_p", "temperature"]}),
    ("samplers", {"samplers": ["top_p", "top_k"]}),
    ("temperature", {"temperature": -1}),
    ("temperature", {"temperature": "0.5"}),
    ("temprature", {"temprature": 0.5}),
    ("top_p", {"top_p": 1.5}),
    ("max_tokens", {"max_tokens": 0}),
    ("max_completion_tokens", {"max_completion_tokens": 1.5}),
    ("min_tokens", {"min_tokens": 30}),
    ("repeat_penalty", {"repeat_penalty": 0}),
    ("n", {"n": 0}),
    ("n", {"n": 129}),
    ("seed", {"seed": 2**70}),
    ("stop", {"stop": [1]}),
    ("stream", {"stream": "yes"}),
    ("top_logprobs", {"top_logprobs": 2}),
    ("top_logprobs", {"logprobs": True, "top_logprobs": 21}),
    ("logit_bias", {"logit_bias": {"260": 1}}),
    ("logit_bias", {"logit_bias": {"5": "much"}}),
    ("prediction", {"prediction": "text"}),
    ("prediction", {"prediction": {"type": "content", "content": "a" * (2**20 + 1)}}),
    ("cache_salt", {"cache_salt": ""}),
    ("cache_salt", {"cache_salt": 5}),
    ("cachesalt", {"cachesalt": "a"}),
    ("stop_token_ids", {"stop_token_ids": [260]}),
    ("stop_token_ids", {"stop_token_ids": "5"}),
    ("no_repeat_ngram_size", {"no_repeat_ngram_size": 2}),
    ("system", {"system": "Be brief."}),
    ("messages[0].name", {"messages": [{"role": "user", "content": "a", "name": 5}]}),
    ("messages[0].content", {"messages": [{"role": "user", "content": None}]}),
    ("speculative.n_max", {"speculative.n_max": -1}),
    ("speculative.p_min", {"speculative": {"p_min": 2}}),
    ("speculative.type", {"speculative.type": "ngram"}),
    ("speculate_verify_strategy", {"speculate_verify_strategy": "tests.scripted:Once"}),
    (
        "speculate_verify_strategy",
        {"speculate_verify_strategy": "greedy", "speculate_verify_options": {"relaxed_topk": 2}},
    ),
    ("speculative_config", {"speculative_config": {"method": "ngram"}}),
    ("speculate_method", {"speculate_method": "tests.scripted:Once"}),
    ("lora_path", {"lora_path": "adapter"}),
    ("chat_template", {"chat_template": "{{ 1 }}"}),
    ("reference", {"reference": "notes.txt"}),
    ("messages", {"messages": []}),
    ("messages", {"messages": [{"role": "user", "content": "a" * CONTEXT}]}),
    ("messages", {"messages": [{"role": "user", "content": "a" * 100 * CONTEXT}]}),
    ("messages[0].role", {"messages": [{"role": "function", "content": "a"}]}),
    ("messages[0].content[0]", {"messages": IMAGE}),
]


@pytest.mark.parametrize(("field", "body"), REFUSED, ids=[field for field, _ in REFUSED])
def test_a_refusal_names_its_field(server, field, body):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(server, extra_body=body)
    assert refusal.value.param == field
    assert refusal.value.body["message"].startswith(field)


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff\xfe{", b"[" * 100_000, b'{"prompt": "\\ud83d"}', b'{"seed": NaN}'],
    ids=len,
)
def test_malformed_bodies(server, body):
    response = server.fetch("/v1/completions", body)
    assert (response.status, json.loads(response.data)["error"]["code"]) == (400, 400)
