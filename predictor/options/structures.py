"""The kinds of the options that hold a JSON structure: a schema, tools, and the choice among them."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from predictor.files.json_values import is_deeper_than
from predictor.options.kinds import Flaw, Text, is_unicode

MOST_DEPTH = 64
MOST_TOOLS = 512
TOOL_NAME = r"[\w.:-]{1,128}"
TOOL_MODES = ("none", "auto", "required")


def plain_json(value: object, longest: int) -> Any:
    """A copy that holds only JSON's values, from such a value or its text."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise Flaw(f"is not valid JSON ({error}); mend it") from None
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError) as error:
        raise Flaw(f"is not JSON ({error}); give only its values") from None
    if len(text) > longest:
        raise Flaw(f"has {len(text)} characters, and the limit is {longest}; shorten it")
    if not is_unicode(text):
        raise Flaw("holds half of a surrogate pair; remove it")
    if is_deeper_than(copy := json.loads(text), MOST_DEPTH):
        raise Flaw(f"is nested over {MOST_DEPTH} levels deep; flatten it")
    return copy


@dataclass(frozen=True)
class JsonObject:
    longest: int

    @property
    def accepts(self) -> str:
        return f"a JSON object of up to {self.longest} characters"

    def normalise(self, value: Any) -> dict[str, Any]:
        if isinstance(value, type) and hasattr(value, "model_json_schema"):  # pydantic's
            value = value.model_json_schema()
        value = plain_json(dict(value) if isinstance(value, Mapping) else value, self.longest)
        if not isinstance(value, dict):
            raise ValueError
        return value


@dataclass(frozen=True)
class BoundedText:
    longest: int

    @property
    def accepts(self) -> str:
        return f"text of 1 to {self.longest} characters"

    def normalise(self, value: object) -> str:
        if not 1 <= len(text := Text().normalise(value)) <= self.longest:
            raise ValueError
        return text


@dataclass(frozen=True)
class Tools:
    """They are stored in OpenAI's form, which templates expect. Its `function` alone is taken too."""

    longest: int

    @property
    def accepts(self) -> str:
        return f"a JSON list of up to {MOST_TOOLS} functions as OpenAI has them, in {self.longest} characters"

    def normalise(self, value: object) -> tuple[dict[str, Any], ...]:
        listed = plain_json(value, self.longest)
        if not isinstance(listed, list) or len(listed) > MOST_TOOLS:
            raise ValueError
        functions: dict[str, dict[str, Any]] = {}
        for index, tool in enumerate(listed):
            function = _function(index, tool)
            if functions.setdefault(function["name"], function) is not function:
                raise Flaw(f"has two functions named {function['name']}; rename one")
        return tuple({"type": "function", "function": function} for function in functions.values())


def _function(index: int, tool: object) -> dict[str, Any]:
    """Errors name a function, since some routes drop other tools from the list, which shifts its index."""
    if not isinstance(tool, dict) or tool.get("type", "function") != "function":
        raise Flaw(
            f'item {index} is not a function; give {{"type": "function", "function": {{"name": ...}}}}'
        )
    given = tool.get("function", {key: value for key, value in tool.items() if key != "type"})
    function = {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else {}
    if not (isinstance(name := function.get("name"), str) and re.fullmatch(TOOL_NAME, name)):
        fault = "without a name" if name is None else f"named {name!r:.150}"
        raise Flaw(f"has a function {fault}; name it with 1 to 128 letters, digits or _.:-")
    for key, kind, noun in (
        ("description", str, "a string"),
        ("parameters", dict, "a JSON schema"),
        ("strict", bool, "true or false"),
    ):
        if not isinstance(function.get(key, kind()), kind):
            raise Flaw(f"({name}) has a wrong {key}; give {noun}")
    if function.get("parameters", {}).get("type", "object") != "object":
        raise Flaw(f"({name}) has parameters that are not of type object; wrap them in one")
    return function


class ToolChoice:
    """A function is stored as {"name": NAME}, since it may be named like a mode."""

    accepts = f"{', '.join(TOOL_MODES)}, a tool's name, or OpenAI's object with that"

    def normalise(self, value: object) -> object:
        if isinstance(value, str) and value in TOOL_MODES:
            return value
        if isinstance(value, str):
            value = plain_json(value, 1024) if value.startswith("{") else {"name": value}
        if not isinstance(value, Mapping) or value.get("type", "function") != "function":
            raise ValueError
        function = value.get("function", value)
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise ValueError
        return {"name": function["name"]}
