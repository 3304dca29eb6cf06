"""Replies as JSON. An iterator in a reply stands for a list whose items are made as they are written."""

import json
from collections.abc import Iterator
from typing import Any

Json = dict[str, Any]

# ASCII only: some clients end a line at U+2028 or U+0085, which would cut an event in two.
_encode = json.JSONEncoder(separators=(",", ":"), default=list).encode


def to_json(value: object) -> bytes:
    return _encode(value).encode()


def to_event(value: Json) -> bytes:
    return b"data: %b\n\n" % to_json(value)


def json_pieces(value: object) -> Iterator[bytes]:
    """What `to_json` gives, with each item of an iterator in a piece of its own."""
    if isinstance(value, dict):
        yield b"{"
        for index, (key, item) in enumerate(value.items()):
            yield b"," * (index > 0) + to_json(key) + b":"
            yield from json_pieces(item)
        yield b"}"
    elif isinstance(value, list | Iterator):
        yield b"["
        for index, item in enumerate(value):
            yield b"," * (index > 0)
            yield from json_pieces(item) if isinstance(value, list) else [to_json(item)]
        yield b"]"
    else:
        yield to_json(value)
