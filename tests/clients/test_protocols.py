"""Tools, thoughts and schemas, through OpenAI's and Anthropic's own clients."""

import json
import re

import anthropic
import jsonschema
import openai
import pydantic
import pytest

from tests.chat.parrot import TOOLS, say
from tests.grammar.test_decoding import TOO_WIDE
from tests.scripted import load

CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "%s"}}\n</tool_call>'
WRITTEN = f"<think>\nHm.\n</think>\n\nOn it.\n{CALL % 'Oslo'}\n{CALL % '東京'}"
CITIES = [{"city": "Oslo"}, {"city": "東京"}]
FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]
THEIR_TOOLS = [
    {"name": t["name"], "description": "A tool.", "input_schema": t["parameters"]} for t in FLAT_TOOLS
]


class Person(pydantic.BaseModel):
    name: str
    age: int


PERSON = '{"name": "A", "age": 3}'


def asking(text):
    return [{"role": "user", "content": say(text)}]


@pytest.fixture(scope="module")
def claude(server):
    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0).messages


def test_chat_calls_whole_and_streamed(server):
    request = {"model": "any", "messages": asking(WRITTEN), "tools": TOOLS, "logprobs": True}
    whole, state = (
        server.client.chat.completions.create(**request),
        openai.lib.streaming.chat.ChatCompletionStreamState(),
    )
    for chunk in server.client.chat.completions.create(**request, stream=True):
        state.handle_chunk(chunk)
    for (choice,) in (whole.choices, state.get_final_completion().choices):
        message = choice.message
        assert (message.reasoning_content, message.reasoning, message.content) == ("Hm.", "Hm.", "On it.")
        assert [json.loads(call.function.arguments) for call in message.tool_calls] == CITIES
        assert (choice.finish_reason, len(choice.logprobs.content)) == (
            "tool_calls",
            whole.usage.completion_tokens,
        )
    assert whole.usage.completion_tokens_details.reasoning_tokens == 5
    message = whole.choices[0].message
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": say("Cold.")} for call in message.tool_calls
    ]
    answer = server.client.chat.completions.create(**request | {"messages": [*asking(""), message, *results]})
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == ("Cold.", "stop")


def test_parse(server, claude):
    chat = server.client.chat.completions.parse(model="any", messages=asking(PERSON), response_format=Person)
    response = server.client.responses.parse(model="any", input=say(PERSON), text_format=Person)
    message = claude.parse(model="any", max_tokens=99, messages=asking(PERSON), output_format=Person)
    assert (
        chat.choices[0].message.parsed
        == response.output_parsed
        == message.parsed_output
        == Person(name="A", age=3)
    )
    tools = [openai.pydantic_function_tool(Person)]
    written = f'<tool_call>\n{{"name": "Person", "arguments": {PERSON}}}\n</tool_call>'
    forced = server.client.chat.completions.parse(
        model="any", messages=asking(written), tools=tools, tool_choice="required"
    )
    assert forced.choices[0].message.tool_calls[0].function.parsed_arguments == Person(name="A", age=3)


def test_responses_whole_and_streamed(server):
    request = {
        "model": "any",
        "input": say(WRITTEN),
        "tools": [*FLAT_TOOLS, {"type": "web_search"}],
        "instructions": "Hi.",
    }
    whole = server.client.responses.create(**request)
    with server.client.responses.stream(**request) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    for response in (whole, stream.get_final_response()):
        thoughts, _, *calls = response.output
        assert (thoughts.content[0].text, response.output_text, response.status) == (
            "Hm.",
            "On it.",
            "completed",
        )
        assert [json.loads(call.arguments) for call in calls] == CITIES
    deltas = [event.delta for event in events if event.type == "response.function_call_arguments.delta"]
    assert "".join(deltas) == "".join(call.arguments for call in calls)
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": say("Cold.")}
        for call in whole.output[2:]
    ]
    opening = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "input_text", "text": "?"}]},
    ]
    answer = server.client.responses.create(
        **request | {"input": [*opening, *whole.output, *results]}, max_output_tokens=3
    )
    assert (answer.output_text, answer.status, answer.usage.output_tokens) == ("Col", "incomplete", 3)


def test_messages_whole_and_streamed(claude):
    request = {
        "model": "any",
        "messages": asking(WRITTEN),
        "tools": THEIR_TOOLS,
        "thinking": {"type": "adaptive"},
    }
    request["system"] = [{"type": "text", "text": "Hi.", "cache_control": {"type": "ephemeral"}}]
    whole = claude.create(**request, max_tokens=999)
    with claude.stream(**request, max_tokens=999) as stream:
        streamed = stream.get_final_message()
    for message in (whole, streamed):
        thoughts, text, *calls = message.content
        assert (thoughts.thinking, text.text, [call.input for call in calls]) == ("Hm.", "On it.", CITIES)
        assert message.stop_reason == "tool_use"
        assert (
            message.usage.input_tokens + message.usage.cache_read_input_tokens
            == claude.count_tokens(**request).input_tokens
        )
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": say("Cold. So")} for call in calls]
    turns = [
        *asking(""),
        {"role": "assistant", "content": whole.content},
        {"role": "user", "content": results},
    ]
    answer = claude.create(**request | {"messages": turns}, max_tokens=99, stop_sequences=[" So"])
    assert (answer.content[0].text, answer.stop_reason, answer.stop_sequence) == (
        "Cold.",
        "stop_sequence",
        " So",
    )


def test_messages_force_a_tool_and_may_be_cut_or_empty(claude):
    choice = {"type": "tool", "name": "weather_alert", "disable_parallel_tool_use": True}
    (call,) = claude.create(
        model="any", max_tokens=99, messages=asking("No."), tools=THEIR_TOOLS, tool_choice=choice
    ).content
    assert (call.name, call.input) == ("weather_alert", {})
    cut = claude.create(model="any", max_tokens=42, messages=asking(CALL % "Oslo"), tools=THEIR_TOOLS)
    assert (cut.stop_reason, cut.content[0].input) == ("max_tokens", {})
    assert [
        block.text for block in claude.create(model="any", max_tokens=9, messages=asking("")).content
    ] == [""]


def test_three_protocols_give_the_model_one_prompt(server, claude):
    call = {"id": "c", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    user, result = {"role": "user", "content": "Cold?"}, say("Yes.")
    chat = [
        {"role": "system", "content": "Hi."},
        user,
        {"role": "assistant", "content": "On it.", "tool_calls": [call]},
    ]
    chat.append({"role": "tool", "tool_call_id": "c", "content": result})
    items = [
        user,
        {"role": "assistant", "content": "On it."},
        {"type": "function_call", "call_id": "c", **call["function"]},
    ]
    items.append({"type": "function_call_output", "call_id": "c", "output": result})
    blocks = [
        {"type": "text", "text": "On it."},
        {"type": "tool_use", "id": "c", "name": "weather", "input": {"city": "Oslo"}},
    ]
    turns = [user, {"role": "assistant", "content": blocks}]
    turns.append(
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": result}]}
    )
    shared = {"model": "any", "cache_salt": "one prompt", "reasoning_effort": "none", "max_tokens": 9}
    count = server.json("/v1/chat/completions", shared | {"messages": chat, "tools": TOOLS})["usage"][
        "prompt_tokens"
    ]
    usage = server.json(
        "/v1/responses", shared | {"input": items, "instructions": "Hi.", "tools": FLAT_TOOLS}
    )["usage"]
    assert usage["input_tokens_details"]["cached_tokens"] == count - 1
    usage = server.json("/v1/messages", shared | {"messages": turns, "system": "Hi.", "tools": THEIR_TOOLS})[
        "usage"
    ]
    assert (usage["cache_read_input_tokens"], usage["input_tokens"]) == (count - 1, 1)


ONE = {"const": [1]}
TAG = {"structures": [{"begin": "<f>", "schema": ONE, "end": "</f>"}], "triggers": ["<f"]}


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions", "/completion"])
@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"response_format": {"type": "json_object"}}, r"\{.*"),
        ({"response_format": {"type": "json_object", "schema": ONE}}, r"\[1\]"),
        ({"response_format": {"type": "structural_tag", **TAG}}, r"<f>\[1\]</f>.*"),
        ({"json_schema": ONE, "grammar": ""}, r"\[1\]"),
        ({"grammar": 'root ::= "x" [0-9]'}, r"x\d"),
        ({"guided_choice": ["p", "q"]}, "p|q"),
        ({"structured_outputs": {"regex": "z+y", "json": None}, "logit_bias": {"121": 99}}, "zy"),
        ({"structured_outputs": {"json": json.dumps(ONE)}}, r"\[1\]"),
        ({"structured_outputs": {"json_object": True}}, r"\{.*"),
    ],
)
def test_each_spelling_of_a_constraint(server, path, fields, pattern):
    text = say("<fun")
    asked = (
        {"messages": [{"role": "user", "content": text}], "reasoning_effort": "none"}
        if "chat" in path
        else {"prompt": text}
    )
    reply = server.json(path, asked | fields | {"max_tokens": 12})
    choice = reply.get("choices", [reply])[0]
    assert re.fullmatch(pattern, choice.get("text") or choice.get("message", choice)["content"], re.DOTALL)


def test_a_structural_tag_may_be_a_token(server):
    tag = {"structures": [{"begin": "<tool_call>", "schema": ONE, "end": "!"}], "triggers": ["<tool_call>"]}
    body = {"prompt": say("a<tool_call>[2]!"), "structured_outputs": {"structural_tag": tag}}
    assert server.json("/completion", body)["content"] == "a<tool_call>[1]!"


HI = {"messages": [{"role": "user", "content": "Hi"}]}
BAD = {"type": "json_schema", "json_schema": {"schema": {"properties": {"a": {"uniqueItems": True}}}}}
IMAGE = [{"role": "user", "content": [{"type": "image"}]}]


@pytest.mark.parametrize(
    ("path", "body", "complaint"),
    [
        (
            "chat/completions",
            HI | {"response_format": BAD},
            "^response_format.json_schema.schema at #/properties/a ",
        ),
        ("chat/completions", HI | {"response_format": {"type": "json_schema"}}, "has no schema"),
        ("chat/completions", HI | {"response_format": {"type": "json"}}, "must have the type"),
        ("chat/completions", HI | {"response_format": BAD, "regex": "a"}, "and regex each constrain"),
        (
            "chat/completions",
            HI | {"structured_outputs": {"whitespace_pattern": " "}},
            "whitespace_pattern is not",
        ),
        ("chat/completions", HI | {"structured_outputs": {"structural_tag": "{}"}}, "must have triggers"),
        ("chat/completions", HI | {"structured_outputs": [1]}, "must be an object"),
        ("chat/completions", HI | {"structured_outputs": {"choice": []}}, "choice is empty"),
        ("chat/completions", HI | {"guided_regex": "("}, "^guided_regex can't be used"),
        ("chat/completions", HI | {"tool_choice": "required"}, "^tool_choice is required"),
        (
            "chat/completions",
            HI | {"add_generation_prompt": True, "continue_final_message": True},
            "must differ",
        ),
        ("chat/completions", HI | {"echo": True}, "^echo is only"),
        ("completions", {"prompt": "a", "tools": TOOLS}, "^tools needs messages"),
        ("responses", {"input": "a", "previous_response_id": "r"}, "^previous_response_id"),
        ("responses", {"input": "a", "top_logprobs": 2}, "^top_logprobs"),
        ("responses", {"input": "a", "truncation": "auto"}, "^truncation"),
        ("responses", {"input": "a", "n": 2}, "^n is only"),
        ("responses", {"input": "a" * 5000}, "^input: the prompt is too long"),
        ("responses", {}, "^input must be"),
        ("responses", {"input": IMAGE}, r"^input\[0\].content\[0\] has the type 'image'"),
        ("responses", {"input": [{"type": "item_reference"}]}, "item_reference"),
        ("responses", {"input": [{"role": "tool", "content": "a"}]}, "role must be"),
        ("messages", {"messages": IMAGE}, r"^messages\[0\].content\[0\] has the type 'image'"),
        ("messages", {"messages": [{"role": "tool"}]}, "role must be"),
        ("messages", HI | {"thinking": {"type": "on"}}, "^thinking has the type"),
        ("messages", HI | {"tool_choice": {"type": "all"}}, "^tool_choice has the type"),
        ("messages", HI | {"tools": "all"}, "^tools must be a list"),
    ],
)
def test_a_bad_request_is_refused_before_its_stream(server, path, body, complaint):
    response = server.fetch(f"/v1/{path}", body | {"stream": True})
    reply = json.loads(response.data)
    assert (response.status, reply.get("type")) == (400, "error" if path == "messages" else None)
    assert re.search(complaint, reply["error"]["message"])


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
def test_replies_and_events_fit_the_openapi_schema(server, path):
    document = server.json("/openapi.json")
    operation = document["paths"][path]["post"]
    tools = {"/v1/responses": FLAT_TOOLS, "/v1/messages": THEIR_TOOLS}.get(path, TOOLS)
    body = {
        "input" if "responses" in path else "messages": asking(WRITTEN),
        "tools": tools,
        "reasoning_effort": "low",
    }
    replies = operation["responses"]["200"]["content"]
    checks = [
        (body, operation["requestBody"]["content"]["application/json"]),
        (server.json(path, body), replies["application/json"]),
    ]
    checks += [
        (event, replies["text/event-stream"]) for event in server.json(path, body | {"stream": True})[::9]
    ]
    for value, media in checks:
        jsonschema.Draft202012Validator(media["schema"] | {"components": document["components"]}).validate(
            value
        )


@pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages"])
def test_a_failing_matcher_ends_a_stream_with_an_error(server, path):
    fields = {"grammar": TOO_WIDE, "reasoning_effort": "none"}
    body = {"input" if "responses" in path else "messages": HI["messages"], "stream": True}
    last = server.json(path, body | fields)[-1]
    assert (last["type"], "grammar failed" in last["error"]["message"]) == ("error", True)


def test_echo_gives_the_prompts_logprobs(server, model):
    text = "héllo<|end|> wörld" + say("")
    (score,) = load(model).score([text], top_logprobs=2)
    request = {"model": "any", "prompt": text, "echo": True, "logprobs": 2}
    for max_tokens in (0, 1):
        (choice,) = server.client.completions.create(**request, max_tokens=max_tokens).choices
        told = choice.logprobs
        assert (choice.text, told.top_logprobs[0]) == (text, None)
        assert told.token_logprobs[: len(told.tokens) - max_tokens] == [None, *score.logprobs]
        assert text[told.text_offset[7] :].startswith(" wörld")
    assert [max(top.values()) for top in told.top_logprobs[1:-1]] == [
        max(top.values()) for top in score.top_logprobs
    ]
    chunks = server.client.completions.create(
        model="any", prompt=[97, *say("bc").encode()], echo=True, stream=True
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == f"a{say('bc')}bc"
