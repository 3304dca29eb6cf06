"""An error names the field that the client sent, and a sampler that is off is not asked for."""

import json

import pytest

from predictor.server.anthropic_api import Message
from predictor.server.errors import ApiError
from predictor.server.fields import Fields
from predictor.server.llama_api import Completion
from predictor.server.responses_api import Response
from predictor.server.route_fields import MOST_MESSAGES
from tests.server.test_fields import Front

HELLO = [{"role": "user", "content": "Hello"}]
BAD_SCHEMA = {"type": "json_schema", "schema": {"type": "nothing"}}
BAD_CALL = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "[1]"}


@pytest.fixture(scope="module")
def front(model):
    return Front(model)


@pytest.mark.parametrize(
    ("kind", "body", "field"),
    [
        (Response, {"input": HELLO * (MOST_MESSAGES + 1)}, "input"),
        (Response, {"input": "a" * 600}, "input"),
        (Response, {"input": [*HELLO, BAD_CALL], "instructions": "Be brief."}, "input[1].arguments"),
        (Response, {"reasoning": {"effort": "utmost"}}, "reasoning.effort"),
        (Response, {"reasoning_effort": "utmost"}, "reasoning_effort"),
        (Response, {"text": {"format": "json"}}, "text.format"),
        (Response, {"text": {"format": {"type": "json_schema"}}}, "text.format"),
        (Response, {"text": {"format": BAD_SCHEMA}}, "text.format.schema"),
        (Message, {"output_config": {"format": BAD_SCHEMA}}, "output_config.format.schema"),
        (Message, {"output_format": {"type": "xml"}}, "output_format"),
        (Message, {"thinking": {"type": "adaptive"}, "output_config": {"effort": 1}}, "output_config.effort"),
        (Message, {"tools": [{"name": "f", "input_schema": []}]}, "tools[0].input_schema"),
        (Message, {"tools": [{"name": "f", "input_schema": {"type": "array"}}]}, "tools[0].input_schema"),
    ],
)
def test_an_error_names_what_was_sent(front, kind, body, field):
    body = {"input" if kind is Response else "messages": HELLO} | body
    with pytest.raises(ApiError) as raised:
        kind(Fields(json.dumps(body).encode(), kind.translate), front.model, front.texts, None)
    assert (raised.value.status, raised.value.body["error"]["param"]) == (400, field)
    assert str(raised.value).startswith(field)


@pytest.mark.parametrize(
    ("on", "off"),
    [
        ({"top_n_sigma": 1}, {"top_n_sigma": 0}),
        ({"top_n_sigma": 1}, {"top_n_sigma": -0.5}),
        ({"xtc_probability": 1}, {"xtc_threshold": 1}),
        ({"dry_multiplier": 1}, {"dry_penalty_last_n": 0}),
    ],
)
def test_only_a_sampler_that_is_on_must_be_in_the_order(front, on, off):
    body = {"prompt": "a", "samplers": ["penalties", "top_k", "top_p", "min_p", "temperature"]} | on
    with pytest.raises(ApiError, match="is on"):
        front.read(Completion, **body)
    assert front.read(Completion, **body | off).settings.temperature_last


@pytest.mark.parametrize(("sigmas", "is_greedy"), [(-1, True), (0, True), (1, False)])
def test_a_sampler_that_is_off_leaves_a_greedy_server_greedy(model, sigmas, is_greedy):
    front = Front(model, decode_strategy="greedy_search")
    assert front.read(Completion, prompt="a", top_n_sigma=sigmas).settings.greedy == is_greedy
