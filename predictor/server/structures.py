"""The fields that wrap a constraint: OpenAI's response_format, and vLLM's structured_outputs."""

import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from predictor.grammar.schemas import prepared
from predictor.server.errors import bad_field
from predictor.server.field_names import EMPTY
from predictor.server.translation import typed

_ANY_OBJECT = {"type": "object"}
_SETTING_OF = {"json": "json_schema", "regex": "regex", "choice": "choices", "grammar": "grammar"}
_WITHOUT_EFFECT = ("disable_fallback", "disable_any_whitespace", "disable_additional_properties")


class Unwrapped(NamedTuple):
    field: str  # as the client spelt it
    setting: str
    value: Any


def unwrapped(values: Mapping[str, Any], markers: Collection[str], format_field: str) -> list[Unwrapped]:
    """`markers` are the model's tokens that a grammar allows only by name. `format_field` is the client's
    name for response_format.
    """
    format = typed(format_field, values.get("response_format"), dict, {}) or {"type": "text"}
    found = _response_format(format_field, format, markers)
    options = typed("structured_outputs", values.get("structured_outputs"), dict, {})
    for key, value in options.items():
        field = f"structured_outputs.{key:.80}"
        if value is None or value is False or key in _WITHOUT_EFFECT:
            continue
        if key == "json_object":
            found.append(Unwrapped(field, "json_schema", _ANY_OBJECT))
        elif key == "structural_tag":
            found.append(Unwrapped(field, "grammar", _tagged(field, value, markers)))
        elif key in ("regex", "choice", "grammar") and value in EMPTY:
            raise bad_field(field, "is empty; fill it in, or leave it out")
        elif key in _SETTING_OF:
            found.append(Unwrapped(field, _SETTING_OF[key], value))
        elif value not in EMPTY:
            raise bad_field(field, "is not supported; leave it out")
    return found


def _response_format(field: str, value: dict[str, Any], markers: Collection[str]) -> list[Unwrapped]:
    """llama.cpp also takes a `schema` beside either type."""
    kind = value.get("type")
    if kind == "text":
        return []
    if kind == "structural_tag":
        return [Unwrapped(field, "grammar", _tagged(field, value, markers))]
    if kind not in ("json_object", "json_schema"):
        raise bad_field(field, "must have the type text, json_object or json_schema")
    if isinstance(inner := value.get("json_schema"), dict) and kind == "json_schema":
        field, value = f"{field}.json_schema", inner
    if value.get("schema") is not None:
        return [Unwrapped(f"{field}.schema", "json_schema", value["schema"])]
    if kind == "json_schema":
        nested = '"json_schema": {"schema": ...}' if field.startswith("response_format") else '"schema": ...'
        raise bad_field(field, f'has no schema; give {{"type": "json_schema", {nested}}}')
    return [Unwrapped(field, "json_schema", _ANY_OBJECT)]


def _tagged(field: str, value: Any, markers: Collection[str]) -> str:
    """Free text, in which a trigger must go on as one of the structures."""
    from llguidance import StructTag

    try:
        value = json.loads(value) if isinstance(value, str) else value
        tags = [
            StructTag(
                trigger=next(trigger for trigger in value["triggers"] if one["begin"].startswith(trigger)),
                begin=one["begin"],
                grammar=prepared(one["schema"]),
                end=one["end"],
            )
            for one in value["structures"]
        ]
        return StructTag.to_grammar(tags, assume_special=any(tag.trigger in markers for tag in tags))
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        AssertionError,
        StopIteration,
        RecursionError,
    ):
        raise bad_field(
            field,
            "must have triggers, and structures, each with a begin that has a trigger, a schema and an end",
        ) from None
