"""JSON schemas: the layout that answers get, and the place at which one fails."""

import copy
import time
from collections.abc import Callable, Iterator
from typing import Any

Schema = dict[str, Any]

# The layout of json.dumps. With no whitespace to choose, all between two values is forced, and so drafted.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LENIENT = {"lenient": True, "coerce_one_of": True}
_DEFINITIONS = ("$defs", "definitions")
_BY_NAME = (*_DEFINITIONS, "properties", "patternProperties")
_IN_PLACE = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_SEARCH_SECONDS = 0.5


def prepared(schema: Schema, is_lenient: bool = False) -> Schema:
    """What fits the result fits the schema, unless it `is_lenient` and passes over keywords that it lacks.

    As in llama.cpp, an object has only the keys that are listed, unless the schema says otherwise.
    """
    schema = copy.deepcopy(schema)
    nodes = list(subschemas(schema))
    if not any(map(_combines, nodes)):
        for node in filter(_lists_its_keys, nodes):
            node.setdefault("additionalProperties", False)
    own = schema.get("x-guidance", {})
    if isinstance(own, dict):
        layout = {} if own.keys() & {"whitespace_flexible", "whitespace_pattern"} else LAYOUT
        schema["x-guidance"] = layout | (_LENIENT if is_lenient else {}) | own
    return schema


def subschemas(schema: Schema) -> Iterator[Schema]:
    yield schema
    for _, child in _children(schema):
        yield from subschemas(child)


def detached(part: Schema, whole: Schema) -> Schema:
    """A part of a schema, with what its references and its layout need of the whole."""
    return part | {key: whole[key] for key in (*_DEFINITIONS, "x-guidance") if key in whole}


def faulty_place(schema: Schema, error_of: Callable[[Schema], str]) -> str:
    """The JSON pointer of the smallest part that fails as the whole does, so far as is quickly found."""
    error, deadline = error_of(schema), time.monotonic() + _SEARCH_SECONDS

    def fails_alike(part: Schema) -> bool:
        return time.monotonic() < deadline and error_of(detached(part, schema)) == error

    place, node = "#", schema
    while found := next((child for child in _children(node) if fails_alike(child[1])), None):
        place, node = f"{place}/{found[0]}", found[1]
    return place


def _children(schema: Schema) -> Iterator[tuple[str, Schema]]:
    for keyword in (*_BY_NAME, *_IN_PLACE):
        value = schema.get(keyword)
        if isinstance(value, dict) and keyword in _IN_PLACE:
            yield keyword, value
        elif isinstance(value, dict | list):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from ((f"{keyword}/{key}", item) for key, item in items if isinstance(item, dict))


def _combines(node: Schema) -> bool:
    """Whether one value is held to several schemas. Closing each to the others' keys would change that."""
    others = node.keys() & {"$ref", "anyOf", "allOf"}
    says_more = node.keys() & {
        "properties",
        "required",
        "patternProperties",
        "minProperties",
        "const",
        "enum",
    }
    is_several = isinstance(node.get("allOf"), list) and len(node["allOf"]) > 1
    return "oneOf" in node or is_several or len(others) + bool(says_more) > 1


def _lists_its_keys(node: Schema) -> bool:
    listed, required = node.get("properties"), node.get("required", [])
    if not isinstance(listed, dict) or not isinstance(required, list):
        return False
    needs_others = node.keys() & {"minProperties", "const", "enum"}
    return bool(listed) and not needs_others and all(isinstance(k, str) and k in listed for k in required)
