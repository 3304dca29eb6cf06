"""What a running server shows: each key of each reply, the metrics, and the kinds of error.

A line of tests/promises/server.txt may be added. None may go.
"""

import json
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from predictor.server.errors import ApiError
from tests.server.conftest import CONTEXT

PINNED = Path(__file__).parents[1] / "promises/server.txt"
DRAFTED = {"max_tokens": 8, "logit_bias": {"97": 100}, "temperature": 0}
USAGE = {"stream_options": {"include_usage": True}}
MESSAGES = [{"role": "user", "content": "aaaaaaaa"}]
GENERATING = {
    "/completion": DRAFTED | {"prompt": "aaaaaaaa", "n_probs": 1, "return_tokens": True},
    "/v1/completions": DRAFTED | USAGE | {"prompt": "aaaaaaaa", "logprobs": 0},
    "/v1/chat/completions": DRAFTED | USAGE | {"messages": MESSAGES, "logprobs": True, "top_logprobs": 1},
}
OTHERS = {
    "/tokenize": {"content": "a", "with_pieces": True},
    "/detokenize": {"tokens": [97]},
    **dict.fromkeys(("/health", "/v1/models", "/props", "/slots")),
}


def key_paths(value, path=""):
    """The path of every key, however deep."""
    if isinstance(value, list):
        for item in value:
            yield from key_paths(item, f"{path}[]")
    elif isinstance(value, dict) and not path.endswith("logprobs.top_logprobs[]"):  # its keys are tokens
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from key_paths(item, f"{path}.{key}")


def surface(server):
    for path, body in (GENERATING | OTHERS).items():
        yield from (f"reply {path} {key}" for key in key_paths(server.json(path, body)))
    vllms = server.json("/tokenize", {"prompt": "a", "return_token_strs": True})
    yield from (f"reply /tokenize {key}" for key in key_paths(vllms))
    for path, body in GENERATING.items():
        for event in server.json(path, body | {"stream": True}):
            yield from (f"event {path} {key}" for key in key_paths(event))
    for path, body in (
        ("/completion", {}),
        ("/completion", {"prompt": "a" * CONTEXT}),
        ("/completion", None),
        ("/completion", b" " * (9 << 20)),
        ("/nowhere", None),
    ):
        response = server.fetch(path, body)
        error = json.loads(response.data)
        yield f"status {response.status} {error['error']['type']}"
        yield from (f"error {key}" for key in key_paths(error))
    for status in (401, 403, 408, 429, 500, 503):  # other tests provoke these
        yield f"status {status} {ApiError(status, '').body['error']['type']}"
    for family in text_string_to_metric_families(server.fetch("/metrics").data.decode()):
        yield from (" ".join(["metric", family.type, one.name, *one.labels]) for one in family.samples)


def test_the_servers_surface_is_the_promised_one(server):
    shown, pinned = set(surface(server)), set(PINNED.read_text(encoding="utf-8").splitlines())
    assert sorted(pinned - shown) == [], "a promise is broken"
    assert sorted(shown - pinned) == [], "public by accident"
