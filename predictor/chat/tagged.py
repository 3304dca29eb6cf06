"""Arguments that each stand in a tag of their own, where a string is written bare and the rest as JSON."""

from collections.abc import Iterator, Mapping
from typing import Any

from predictor.errors import BadSetting

Schema = dict[str, Any]

_NOTES = {
    "title",
    "description",
    "default",
    "examples",
    "$schema",
    "$id",
    "$comment",
    "$defs",
    "definitions",
    "x-guidance",
}
_OF_OBJECTS = {"type", "properties", "required", "additionalProperties"}
_MOST_HOPS = 8


def properties_of(function: Mapping[str, Any], root: Schema) -> tuple[Schema, list[Any]]:
    """Of `root`, which is the function's parameters. Also returns those that are required."""
    own = _resolved(root, root)
    listed, required = own.get("properties"), own.get("required")
    listed, required = (
        listed if isinstance(listed, dict) else {},
        required if isinstance(required, list) else [],
    )
    unheeded = [
        *(own.keys() - _NOTES - _OF_OBJECTS),
        *("required" for name in required if name not in [*listed]),
    ]
    if unheeded and function.get("strict"):
        cause = f"this model writes only the listed properties, so {min(unheeded):.80} can't be enforced"
        raise BadSetting(f"tools ({function['name']}) at # can't be used ({cause}); change it", "tools")
    return listed, required


def bare_values(schema: object, root: Schema, is_held: bool) -> list[str | None] | None:
    """None if the argument is JSON. Otherwise the strings that it may be, or "" for any, and None for null.

    One that is held to its schema is bare only if that asks no more of a string than this can say.
    """
    values: list[str | None] = []
    for option in _options(schema, root):
        kinds = option.get("type", "string")
        kinds = kinds if isinstance(kinds, list) else [kinds]
        listed = option.get("enum", [""] * ("string" in kinds) + [None] * ("null" in kinds))
        listed = listed if isinstance(listed, list) else [0]
        own = [value for value in listed if value is None or isinstance(value, str)]
        is_plain = option.keys() <= {*_NOTES, "type", "enum"} and all(
            kind in ("string", "null") for kind in kinds
        )
        if is_held and not (is_plain and own == listed and "" not in option.get("enum", ())):
            return None
        values += (
            own if "type" in option or not option.keys() & {"properties", "items", "allOf", "const"} else []
        )
    if not any(isinstance(value, str) for value in values):
        return None
    return values if is_held else ["", *[None] * (None in values)]


def _options(schema: object, root: Schema) -> Iterator[Schema]:
    own = _resolved(schema, root)
    if own.keys() - _NOTES == {"anyOf"} and isinstance(own["anyOf"], list):
        yield from (_resolved(option, root) for option in own["anyOf"])
    else:
        yield own


def _resolved(schema: object, root: Schema) -> Schema:
    """Follows a reference that stands alone, to a definition."""
    own = schema if isinstance(schema, dict) else {"const": schema}
    for _ in range(_MOST_HOPS):
        _, section, name = [*str(own.get("$ref")).split("/", 2), "", ""][:3]
        defined = root.get(section)
        is_alone = own.keys() - _NOTES <= {"$ref", *(["type"] if own is root else [])}
        if not (is_alone and isinstance(defined, dict) and isinstance(defined.get(name), dict)):
            break
        own = defined[name]
    return own
