"""Reads another protocol's values, with errors that name them as its client did."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from predictor.server.encoding import Json
from predictor.server.errors import bad_field

T = TypeVar("T")
_NOUNS: dict[type, str] = {str: "a string", dict: "an object", list: "a list"}


class Translated(NamedTuple):
    values: Json  # the fields of OpenAI's chat
    origins: Mapping[str, str]  # the client's name for each of them that has another


Translate = Callable[[Json], Translated]


def typed(field: str, value: Any, kind: type[T], default: T | None = None) -> T:
    value = default if value is None else value
    if not isinstance(value, kind):
        raise bad_field(field, f"must be {_NOUNS[kind]}")
    return value


def objects(field: str, value: Any) -> Iterator[tuple[str, Json]]:
    """A list's, each with its name."""
    for index, item in enumerate(typed(field, value, list, [])):
        yield f"{field}[{index}]", typed(f"{field}[{index}]", item, dict)


def text_of(field: str, content: Any, types: Collection[str]) -> str:
    """Of a string, or of a list of parts of those types."""
    if isinstance(content, str):
        return content
    texts = []
    for name, part in objects(field, content):
        if not (isinstance(part.get("type"), str) and part["type"] in types):
            raise unknown_type(name, part)
        texts.append(typed(f"{name}.text", part.get("text"), str))
    return "\n".join(texts)


def unknown_type(field: str, item: Json) -> Exception:
    return bad_field(field, f"has the type {item.get('type')!r:.40}, which is not supported; leave it out")


def tool_call(field: str, item: Json, id_key: str, arguments: Any) -> Json:
    function = {"name": typed(f"{field}.name", item.get("name"), str), "arguments": arguments}
    return {"id": typed(f"{field}.{id_key}", item.get(id_key), str), "type": "function", "function": function}
