"""/openapi.json is true: of the routes, of the fields that they read, and of what they answer."""

import asyncio
import json
import re
from contextlib import closing

import httpx
import pytest
from jsonschema import Draft202012Validator
from openapi_spec_validator import validate

from predictor.server.errors import ApiError
from predictor.server.field_names import EMPTY, LACKING, OF_CHATS, OFF_IF_EMPTY, SAMPLER_ORDERS, SETTING_OF
from predictor.server.fields import Fields
from predictor.server.llama_api import Completion, detokenize, tokenize
from predictor.server.openai_api import ChatCompletion, TextCompletion
from tests.server.conftest import CONTEXT, KEYS
from tests.server.test_fields import Front
from tests.server.test_gate import FOREIGN, app_of
from tests.server.test_limits import head, opened, rest_of
from tests.server.test_promises import GENERATING, MESSAGES, OTHERS, key_paths

JSON, EVENTS = "application/json", "text/event-stream"
EXCHANGES = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": TextCompletion,
    "/completion": Completion,
}
CONVERSIONS = {"/tokenize": tokenize, "/detokenize": detokenize}
LEAST_BODIES = {
    "/v1/chat/completions": {"messages": MESSAGES},
    "/v1/completions": {"prompt": "a"},
    "/completion": {"prompt": "a"},
    "/tokenize": {},
    "/detokenize": {},
}


def ask(app, method, path, headers=None):
    """The app is not started, so it has no model."""

    async def request():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            return await client.request(method, f"http://127.0.0.1:8080{path}", headers=headers)

    return asyncio.run(request())


class Document:
    def __init__(self, content):
        self.content = content

    def operation(self, path):
        (operation,) = self.content["paths"][path].values()
        return operation

    def inlined(self, schema, closed=False):
        """Without references. If `closed`, an object may have only the keys that are described."""
        if isinstance(schema, list):
            return [self.inlined(item, closed) for item in schema]
        if not isinstance(schema, dict):
            return schema
        if "$ref" in schema:
            return self.inlined(self.content["components"]["schemas"][schema["$ref"].split("/")[-1]], closed)
        schema = {key: self.inlined(value, closed) for key, value in schema.items()}
        return schema | {"additionalProperties": False} if closed and "properties" in schema else schema

    def request(self, path):
        return self.inlined(self.operation(path)["requestBody"]["content"][JSON]["schema"])

    def reply(self, path, status=200, media_type=JSON):
        response = self.operation(path)["responses"][str(status)]
        return self.inlined(response["content"][media_type]["schema"], closed=True)

    def check(self, path, status, headers, data):
        """The values in a response, each of which fits."""
        media_type = headers["Content-Type"].partition(";")[0]
        if media_type == EVENTS:
            texts = [event.removeprefix("data: ") for event in data.decode().split("\n\n")[:-1]]
            values = [text if text == "[DONE]" else json.loads(text) for text in texts]
        else:
            values = [json.loads(data) if media_type == JSON else data.decode()]
        validator = Draft202012Validator(self.reply(path, status, media_type))
        for value in values:
            validator.validate(value)
        for name, header in self.operation(path)["responses"][str(status)].get("headers", {}).items():
            assert headers[name] in header["schema"]["enum"]
        return values

    def fetch(self, server, path, body=None, status=200, name=""):
        response = server.fetch(path.replace("{name}", name), body)
        assert response.status == status, response.data
        return self.check(path, status, response.headers, response.data)


@pytest.fixture(scope="module")
def document(server):
    return Document(server.json("/openapi.json"))


@pytest.fixture(scope="module")
def front(model):
    return Front(model)


def read(front, path, fields):
    """What the route does with a body, short of generating."""
    if path in CONVERSIONS:
        return CONVERSIONS[path](fields, front.texts)
    return EXCHANGES[path](fields, front.model, front.texts, fields.salt())


@pytest.mark.no_cover
@pytest.mark.parametrize("options", [{}, {"api_key": "k"}], ids=str)
def test_it_is_valid_and_has_every_route(options):
    app = app_of(**options)
    content = ask(app, "GET", "/openapi.json", {"X-Api-Key": "k"}).json()
    validate(content)
    for schema in content["components"]["schemas"].values():
        Draft202012Validator.check_schema(schema)
    served = {(route.path_format, method) for route in app.routes for method in route.methods - {"HEAD"}}
    assert {(path, method.upper()) for path, item in content["paths"].items() for method in item} == served


@pytest.mark.parametrize(
    ("options", "headers", "status"),
    [
        ({}, {}, 200),
        ({}, {"Host": "evil.example"}, 403),
        ({}, {"Origin": FOREIGN}, 403),
        ({"api_key": "k"}, {}, 401),
        ({"api_key": "k"}, {"Host": "llm.example", "Authorization": "Bearer k"}, 200),
    ],
)
def test_it_is_guarded_like_the_rest_and_says_how(options, headers, status):
    app = app_of(**options)
    assert [ask(app, "GET", path, headers).status_code for path in ("/openapi.json", "/metrics")] == [
        status
    ] * 2
    document = Document(ask(app, "GET", "/openapi.json", {"X-Api-Key": "k"}).json())
    for path, item in document.content["paths"].items():
        ((method, operation),) = item.items()
        response = ask(app, method, path, headers)
        document.check(path, response.status_code, response.headers, response.content)
        assert bool(operation["security"]) == (ask(app, method, path).status_code == 401)


def test_each_scheme_lets_a_key_in(tenants):
    content = tenants.json("/openapi.json")
    schemes = content["components"]["securitySchemes"]
    assert content["paths"]["/props"]["get"]["security"] == [{name: []} for name in schemes]
    for one in schemes.values():
        headers = {one["name"]: KEYS[1]} if "name" in one else {"Authorization": f"{one['scheme']} {KEYS[1]}"}
        assert tenants.fetch("/props", headers=headers).status == 200
    assert not any(key in json.dumps(content) for key in KEYS)


class Watched(dict):
    """Notes each name that is looked for."""

    def __init__(self, values, names):
        super().__init__(values)
        self.names = names

    def __contains__(self, name):
        self.names.add(name)
        return super().__contains__(name)

    def get(self, name, default=None):
        self.names.add(name)
        return super().get(name, default)


@pytest.mark.parametrize("path", LEAST_BODIES)
def test_its_fields_are_those_that_the_route_reads(document, front, path):
    names = set()
    for body in [LEAST_BODIES[path], *[{"messages": MESSAGES}] * (path == "/tokenize")]:
        fields = Fields(json.dumps(body).encode())
        fields._values = Watched(fields._values, names)
        read(front, path, fields)
    schema = document.request(path)
    described = dict(schema["properties"])
    assert all(one["description"] for one in described.values())
    if nested := described.pop("speculative", None):  # it is flattened before any field is read
        dotted = {name.partition(".")[2] for name in names if name.startswith("speculative.")}
        assert set(nested["anyOf"][0]["properties"]) == dotted
    assert set(described) == names - set(LACKING)
    assert set(schema.get("required", ())) == set(LEAST_BODIES[path])
    assert set(LACKING) <= set(schema["allOf"][0]["properties"])


def edges(schema):
    """Values at each limit that the schema states, and just beyond it."""
    for one in schema.get("anyOf", [schema]):
        yield from one.get("enum", ())
        if "maximum" in one:
            step = 1 if one["type"] == "integer" else 0.001
            yield from (one["minimum"] - step, one["minimum"], one["maximum"], one["maximum"] + step)
        if 0 < one.get("maxLength", 0) <= CONTEXT:
            yield from ("a" * one["maxLength"], "a" * (one["maxLength"] + 1))
        if one.get("maxItems", CONTEXT) < CONTEXT:
            for item in (1, "a"):
                yield from ([item] * one["maxItems"], [item] * (one["maxItems"] + 1))


ODD_VALUES = [None, True, False, -3, -2, -1, 0, 1, 2, 0.5, "", "a", [], [1], ["a"], [[1]], {}, {"a": 1}]
OF_THE_MODEL = (
    "takes no speculate_verify_options",
    "but ids run from 0",
    "is empty, so there is nothing",
    "tokens alone; raise src_length",
    "needs messages",
    "is not valid GBNF",
    "can't be used",
    "there are no tools",
    "has a tool call",
)
PARTS = [{"type": "text", "text": "a"}]
STRUCTURES = {
    "prompt": [["a", 1], ["a", [1, "b"]], [[]], [[1], 1], [-1]],
    "logit_bias": [{"5": False}, {"5": True}, {"5": 2e9}, [[5, 1], ["a", False]], [[5]], {"a" * 257: 1}],
    "prediction": [{"type": "content", "content": one} for one in ("a", PARTS, None, [{"type": "image"}])],
    "stream_options": [{"include_usage": one} for one in (True, None, "yes")],
    "speculative": [{"n_max": 256}, {"n_max": 257}, {"p_min": None}],
    "messages": [
        [{"role": role} | rest]
        for role in ("developer", "user", "assistant", "tool")
        for rest in (
            *({}, {"content": None}, {"content": PARTS}, {"content": [1]}),
            *({"content": "a", name: one} for name in ("name", "tool_calls") for one in (None, ["f"])),
        )
    ],
}


def is_forgiven(name, value):
    """What the server takes, though no client should send it."""
    switches = (
        "ignore_eos",
        "temperature_last",
        "cache_prompt",
        "parallel_tool_calls",
        "continue_final_message",
    )
    return (
        (name in switches and value in (0, 1))
        or (
            name in ("stop", "stop_sequences", "dry_sequence_breakers", "n_cmpl", "stream_options")
            and not value
        )
        or value in LACKING.get(name, OF_CHATS.get(name, ()))  # in Python, True is 1
        or (SETTING_OF.get(name) in OFF_IF_EMPTY and value in EMPTY)
    )


@pytest.mark.no_cover
@pytest.mark.parametrize("path", LEAST_BODIES)
def test_it_takes_the_values_that_the_route_takes(document, front, path):
    schema = document.request(path)
    validator, wrong = Draft202012Validator(schema), []
    refused = schema["allOf"][0]["properties"] if path == "/detokenize" else {}  # alike for all routes
    for name, described in (schema["properties"] | refused).items():
        for value in [*ODD_VALUES, *edges(described), *STRUCTURES.get(name, ())]:
            body = LEAST_BODIES[path] | {name: value}
            if name == "top_logprobs":
                body["logprobs"] = True
            elif name == "samplers" and isinstance(value, list):  # the order is stated in words
                body[name] = [*SAMPLER_ORDERS[True], *map(str, value)]
            try:
                read(front, path, Fields(json.dumps(body).encode()))
                complaint = None
            except ApiError as error:
                complaint = str(error)
            if validator.is_valid(body):
                is_true = not complaint or any(words in complaint for words in OF_THE_MODEL)
            else:
                is_true = complaint or is_forgiven(name, value)
            if not is_true:
                wrong.append((name, str(value)[:60], complaint))
    assert wrong == [], "\n".join(map(str, wrong))


def described_paths(schema, path=""):
    """As `key_paths`."""
    for one in schema.get("anyOf", [schema]):
        if "items" in one:
            yield from described_paths(one["items"], f"{path}[]")
        for key, item in one.get("properties", {}).items():
            yield f"{path}.{key}"
            yield from described_paths(item, f"{path}.{key}")


@pytest.mark.parametrize("path", GENERATING)
@pytest.mark.parametrize("stream", [False, True])
def test_answers_fit_it_and_have_all_that_it_describes(server, document, path, stream):
    rich = GENERATING[path] | {"stream": stream} | ({"logprobs": 1} if path == "/v1/completions" else {})
    plain = LEAST_BODIES[path] | {"stream": stream, "max_tokens": 3, "speculate_verify_strategy": "exact"}
    shown = set()
    for body in rich, rich | {"n": 2}, rich | {"stop": "aa"}, plain, plain | {"speculative.n_max": 0}:
        Draft202012Validator(document.request(path)).validate(body)
        shown.update(*map(key_paths, document.fetch(server, path, body)))
    described = set(described_paths(document.reply(path, 200, EVENTS if stream else JSON)))
    # This model neither thinks nor calls tools: tests/clients has those replies.
    assert {
        key for key in described if not re.search(r"^\.error|\.(reasoning(_content)?$|tool_calls)", key)
    } == shown


def test_other_replies_fit_it_and_have_all_that_it_describes(server, document):
    name = server.json("/v1/models")["data"][0]["id"]
    tokenized = [{"prompt": "é", "return_token_strs": True, "with_pieces": True}, {"messages": MESSAGES}]
    for path in [*OTHERS, "/v1/models/{name}", "/metrics"]:
        bodies = [OTHERS.get(path), *tokenized * (path == "/tokenize")]
        values = [value for body in bodies for value in document.fetch(server, path, body, name=name)]
        if path != "/metrics":
            assert set().union(*map(key_paths, values)) == set(described_paths(document.reply(path)))
    with closing(
        server.send("/completion", {"prompt": "a", "n": 8, "ignore_eos": True, "stream": True})
    ) as busy:
        assert busy.getresponse().readline()
        assert any(slot["is_processing"] for slot in document.fetch(server, "/slots")[0])
    server.settled()


def test_errors_fit_it(server, tenants, document):
    errors = [
        *document.fetch(server, "/completion", b"{", 400),
        *document.fetch(server, "/completion", {"prompt": "a" * CONTEXT}, 400),
        *document.fetch(server, "/v1/chat/completions", {"messages": MESSAGES, "top_p": 2}, 400),
        *document.fetch(server, "/v1/models/{name}", None, 404, name="other"),
        *document.fetch(server, "/tokenize", b" " * (9 << 20), 413),
    ]
    assert set().union(*map(key_paths, errors)) == set(described_paths(document.reply("/completion", 400)))
    with opened(tenants, head(9)) as stalled:
        late = json.loads(rest_of(stalled).partition(b"\r\n\r\n")[2])
    Draft202012Validator(document.reply("/completion", 408)).validate(late)
    for status in 429, 500, 503:  # other tests provoke these
        error = ApiError(status, "")
        Draft202012Validator(document.reply("/completion", status)).validate(error.body)
        Draft202012Validator(document.reply("/completion", 200, EVENTS)).validate(error.body)
