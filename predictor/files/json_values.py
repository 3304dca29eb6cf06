"""JSON values that are written back as they were read, though a float could not hold their digits."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from typing import Any

_LONGEST_INTEGER = 640  # the lowest limit that Python may have on the digits of an int
_encode = json.JSONEncoder(ensure_ascii=False).encode
_PIECE_CHARACTERS = 1 << 16


class SpeltNumber(float):
    """A number that Python would spell another way, such as 1.10, 1e999 or one of 30 digits."""

    __slots__ = ("spelling",)
    spelling: str


def _spelt(spelling: str) -> float:
    if repr(plain := float(spelling)) == spelling:
        return plain
    number = SpeltNumber(plain)
    number.spelling = spelling
    return number


def _integer(spelling: str) -> float:
    return _spelt(spelling) if len(spelling) > _LONGEST_INTEGER or spelling == "-0" else int(spelling)


def decoder(**options: Any) -> json.JSONDecoder:
    """Python and pandas write NaN for a missing value. That is not JSON, and becomes null."""
    return json.JSONDecoder(parse_float=_spelt, parse_int=_integer, parse_constant=lambda _: None, **options)


def json_pieces(value: object) -> Iterator[str]:
    """The value on one line, in pieces so that a long string is never copied whole."""
    if isinstance(value, dict):
        yield "{"
        for place, (key, item) in enumerate(value.items()):
            yield f"{', ' if place else ''}{_encode(key)}: "
            yield from json_pieces(item)
        yield "}"
    elif isinstance(value, list | tuple):
        yield "["
        for place, item in enumerate(value):
            if place:
                yield ", "
            yield from json_pieces(item)
        yield "]"
    elif isinstance(value, str):
        yield '"'
        for start in range(0, len(value), _PIECE_CHARACTERS):
            yield _encode(value[start : start + _PIECE_CHARACTERS])[1:-1]
        yield '"'
    elif isinstance(value, SpeltNumber):
        yield value.spelling
    elif isinstance(value, float):
        yield float.__repr__(value) if math.isfinite(value) else "null"
    else:
        yield _encode(value)


def is_deeper_than(value: object, most_levels: int) -> bool:
    """Counts objects and arrays, level by level so that no depth overflows the stack."""
    level = [value]
    for _ in range(most_levels + 1):
        if not (nodes := [node for node in level if isinstance(node, dict | list)]):
            return False
        level = [child for node in nodes for child in (node.values() if isinstance(node, dict) else node)]
    return True


def is_spelt_alike(first: object, second: object) -> bool:
    """Stricter than ==, for which true is 1, and long numbers differ only in their first digits."""
    if type(first) is not type(second) or first != second:
        return False
    return isinstance(first, str | int) or "".join(json_pieces(first)) == "".join(json_pieces(second))
