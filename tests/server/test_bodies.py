"""Any body gets an answer or a one-line refusal, and a long reply is written a part at a time."""

import json
import random
from contextlib import closing

import pytest

from benchmarks.server.process import events_of
from predictor.arguments import REQUEST_OPTIONS
from predictor.server.encoding import json_pieces, to_json
from predictor.server.field_names import ALIASES, LACKING, SAMPLER_ORDERS
from predictor.server.writing import LONGEST_WRITE
from tests.fuzzing import ROUNDS, damage_value

PATHS = ["/completion", "/v1/completions", "/v1/chat/completions"] * 2 + ["/tokenize", "/detokenize"]
NAMES = [*ALIASES, *REQUEST_OPTIONS, *sorted(LACKING)[::8], "speculative", "samplers", "temperature\n"]
NAMES += [
    "n",
    "n_cmpl",
    "n_probs",
    "logprobs",
    "top_logprobs",
    "stream_options",
    "with_pieces",
    "add_special",
]
NAMES += ["prompt", "messages", "prediction", "content", "tokens", "logit_bias", "stop"] * 2
ATOMS = [None, True, False, -1, 0, 1, 2, 0.5, 1e-320, 1e308, 10**30, 10**400, float("nan"), float("inf")]
ATOMS += ["", " ", "a\r\n", "\0", "\ud800", "<|end|>", "text", "content", "user", SAMPLER_ORDERS[True]]
KEYS = ["type", "text", "role", "content", "include_usage", "n_max", "5", "-1", "٣", "\ud800"]


def any_value(rng, depth=0):
    kind = rng.random() if depth < 3 else 1
    if kind < 0.25:
        return [any_value(rng, depth + 1) for _ in range(rng.randrange(3))]
    if kind < 0.4:
        return {key: any_value(rng, depth + 1) for key in rng.sample(KEYS, 2)}
    return rng.choice(ATOMS)


def allowed_value(rng, kind):
    """At an edge of the setting's range."""
    if hasattr(kind, "least"):
        return rng.choice([kind.least, kind.most])
    return rng.choice(getattr(kind, "names", [True, False]))


def any_body(rng):
    body = {
        "prompt": "ab ab",
        "messages": [{"role": "user", "content": [{"type": "text", "text": "ab ab"}]}],
        "prediction": {"type": "content", "content": "ab"},
        "max_tokens": 3,
        "stream": rng.random() < 0.3,
    }
    for name in rng.sample(sorted(REQUEST_OPTIONS), rng.randrange(4)):
        body[name] = allowed_value(rng, REQUEST_OPTIONS[name].kind)
    kind = rng.random()
    if kind < 0.5:
        body[rng.choice(NAMES)] = any_value(rng)
    elif kind < 0.65:
        inner = rng.choice([body["prediction"], body["messages"][0], body["messages"][0]["content"][0]])
        inner[rng.choice(list(inner))] = any_value(rng)
    data = bytearray(json.dumps(body).encode())
    if kind > 0.9:
        place = rng.randrange(len(data))
        data[place : place + rng.randrange(3)] = rng.randbytes(rng.randrange(3))
    return bytes(data)


def refuse_constant(name):
    raise ValueError(f"{name} is not JSON")


def fuzz(server, requests):
    statuses = []
    for path, body in requests:
        response = server.fetch(path, body)
        statuses.append(response.status)
        assert response.status in (200, 400), (body, response.data)
        if response.headers["content-type"] == "text/event-stream":
            assert "error" not in events_of(response.data)[-1], body
            continue
        reply = json.loads(response.data, parse_constant=refuse_constant)
        if response.status == 400:
            (line,) = reply["error"]["message"].splitlines()
            assert len(line) < 400, body
    return statuses


def test_any_body_gets_an_answer_or_one_line(server):
    rng = random.Random(0)
    statuses = fuzz(server, ((rng.choice(PATHS), body) for body in map(any_body, [rng] * 800)))
    assert 200 < statuses.count(200) < 600
    assert "Traceback" not in server.log


SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
TOOL = {"name": "f", "description": "A tool.", "parameters": SCHEMA, "strict": True}
FORMAT, CALL = {"name": "a", "schema": SCHEMA}, {"name": "f", "arguments": '{"n": 1}'}
WITH_TOOLS = {
    "/v1/chat/completions": {
        "messages": [
            {"role": "user", "content": "a"},
            {"role": "assistant", "tool_calls": [{"id": "c", "type": "function", "function": CALL}]},
            {"role": "tool", "tool_call_id": "c", "content": "b"},
        ],
        "tools": [{"type": "function", "function": TOOL}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "response_format": {"type": "json_schema", "json_schema": FORMAT},
    },
    "/v1/responses": {
        "instructions": "a",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "b"}]},
            {"type": "function_call", "call_id": "c", **CALL},
            {"type": "function_call_output", "call_id": "c", "output": "b"},
        ],
        "tools": [{"type": "function", **TOOL}],
        "tool_choice": {"type": "function", "name": "f"},
        "text": {"format": {"type": "json_schema", **FORMAT}},
        "reasoning": {"effort": "low"},
    },
    "/v1/messages": {
        "system": [{"type": "text", "text": "a"}],
        "messages": [
            {"role": "user", "content": "a"},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "b", "signature": ""},
                    {"type": "tool_use", "id": "c", "name": "f", "input": {"n": 1}},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "b"}]},
        ],
        "tools": [{"name": "f", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "f"},
        "thinking": {"type": "enabled", "budget_tokens": 1024},
    },
}


@pytest.mark.parametrize("path", WITH_TOOLS)
def test_a_damaged_conversation_with_tools_gets_an_answer_or_one_line(server, path):
    rng, brief = random.Random(0), {"max_output_tokens" if "responses" in path else "max_tokens": 2}
    server.json(path, WITH_TOOLS[path] | brief)
    bodies = (damage_value(WITH_TOOLS[path], rng) | brief for _ in range(80 * ROUNDS))
    assert {*fuzz(server, ((path, body) for body in bodies))} == {200, 400}
    assert "Traceback" not in server.log


def test_pieces_join_to_the_whole():
    rng = random.Random(0)
    for _ in range(200):
        value, items = any_value(rng), [any_value(rng) for _ in range(rng.randrange(3))]
        pieces = json_pieces([value, {"lazy": iter(items)}])
        assert b"".join(pieces) == to_json([value, {"lazy": items}])


def test_many_logprobs_are_written_in_parts(server):
    body = {"prompt": "a", "n_predict": 100, "ignore_eos": True, "n_probs": 100}
    with closing(server.send("/completion", body)) as connection:
        file, parts = connection.getresponse().fp, []
        while size := int(file.readline(), 16):  # HTTP's chunks are the server's writes
            parts.append(file.read(size + 2)[:-2])
    assert max(map(len, parts)) < 2 * LONGEST_WRITE < sum(map(len, parts)) / 4
    entries = json.loads(b"".join(parts))["completion_probabilities"]
    assert [len(entry["top_logprobs"]) for entry in entries] == [100] * 100
