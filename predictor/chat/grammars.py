"""The grammar of a whole answer: free thoughts, and then free text, a user's grammar or tool calls."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from predictor.chat.dialect import PARAMETER, PARAMETER_END, PARAMETER_NAME_END, CallFormat
from predictor.chat.shape import GAP, Shape
from predictor.chat.tagged import bare_values, properties_of
from predictor.grammar.definition import Grammar, Subgrammar, quoted
from predictor.grammar.schemas import detached, prepared
from predictor.options.answer_shape import ShapeSettings

Function = Mapping[str, Any]


def whole_grammar(
    shape: Shape, answer: Subgrammar | None, functions: Sequence[Function], settings: ShapeSettings
) -> Grammar:
    """`answer` is the user's, if the text may be an answer to it."""
    if not shape.is_parsed or not (answer or functions):
        return (answer,) if answer else ()
    writer = _Writer(shape)
    endings = writer.endings(functions, settings) if functions else []
    if answer:
        writer.parts.append(answer)
        endings.append(f"@{answer.name}")
    start = f"start: {writer.thoughts()} ({' | '.join(endings)})"
    lark = "\n".join([start, *writer.rules, "TEXT: /(?s:.+)/", "ANY: /(?s:.*)/"])
    return (Subgrammar("start", lark, "tools" if functions else writer.parts[-1].setting), *writer.parts)


def bare_arguments(function: Function, is_forced: bool) -> dict[str, bool]:
    """For `Shape.functions`."""
    root, is_held = _parameters(function), is_forced or function.get("strict", False)
    values = {name: bare_values(own, root, is_held) for name, own in properties_of(function, root)[0].items()}
    return {name: None in own for name, own in values.items() if own}


def _parameters(function: Function) -> dict[str, Any]:
    given: dict[str, Any] = {"type": "object"} | (function.get("parameters") or {"properties": {}})
    needs_keys = given.get("required") or given.keys() & {"minProperties", "$ref", "anyOf", "allOf", "oneOf"}
    if given.get("properties") == {} and not needs_keys:
        given.setdefault("additionalProperties", False)
    return given


class _Writer:
    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        self._tokens = {stand_in: token for token, stand_in in shape.stand_ins.items()}
        self._lazy: dict[str, str] = {}  # rules' names
        self.rules: list[str] = []
        self.parts: list[Subgrammar] = []

    def thoughts(self) -> str:
        if not self._shape.thinking:
            return ""
        opener, closer = self._shape.thinking
        gap = r"/\n{1,2}/?" if self._shape.has_free_text else quoted(GAP)
        rest = f"{self._through(closer)} {gap}"
        return f"({self._through(opener, is_at_once=True)} {rest})?" if opener else rest

    def endings(self, functions: Sequence[Function], settings: ShapeSettings) -> list[str]:
        format = self._shape.calls
        assert format
        is_forced, is_free = settings.tool_choice != "auto", self._shape.has_free_text
        # By each function's name, with the text that follows it.
        arguments = {
            one["name"] + format.middle: self._arguments(one, format, is_forced) for one in functions
        }
        self.rules.append(
            "call: " + " | ".join(f"{self._literal(head)} {own}" for head, own in arguments.items())
        )
        is_single = not settings.parallel_tool_calls or isinstance(settings.tool_choice, dict)
        more = "" if is_single or not format.between else f"({self._literal(format.between)} call)*"
        rest = f"{more} {self._literal(format.after)}"
        opener = " | ".join(self._through(one, is_at_once=not is_free) for one in format.openers)
        endings = [f"({opener}) {self._literal(format.before)} call {rest}"]
        for head, own in () if format.needs_opener else arguments.items():
            endings.append(f"{self._through(format.before + head, is_at_once=True)} {own} {rest}")
        if is_free:
            endings.append("TEXT?")
        if is_free and format.no_call:
            endings.append(f"({opener}) {self._literal(format.no_call)} TEXT")
        return endings

    def _arguments(self, function: Function, format: CallFormat, is_forced: bool) -> str:
        """A call that is neither forced nor strict has any arguments that can be parsed."""
        is_strict, root = function.get("strict", False), _parameters(function)
        is_held = is_forced or is_strict
        schema = prepared(root if is_held else {"type": "object"}, is_lenient=not is_strict)
        if not format.has_tagged_arguments:
            return self._schema(schema, f" ({function['name']})")
        listed, required = properties_of(function, schema if is_held else root)
        tagged = {}
        for name, own in listed.items():
            if (values := bare_values(own, root, is_held)) is None:
                own = detached(own if is_held and isinstance(own, dict) else {}, schema)
                place = f" ({function['name']}, {name:.80})"
                value = f"{self._schema(own, place)} {quoted(PARAMETER_END)}"
            elif "" in values:
                value = self._through(PARAMETER_END)
            else:
                value = f"({' | '.join(quoted((one or 'null') + PARAMETER_END) for one in values)})"
            tagged[name] = f"({quoted(PARAMETER + name + PARAMETER_NAME_END)} {value})"
        if tagged and not is_held:
            return f"({' | '.join(tagged.values())})*"
        return " ".join(rule + "?" * (name not in required) for name, rule in tagged.items())

    def _schema(self, schema: dict[str, Any], place: str) -> str:
        part = next(
            (part for part in self.parts[-1:] if part.body == schema and not schema.get("properties")), None
        )
        if part is None:
            self.parts.append(part := Subgrammar(f"json{len(self.parts)}", schema, "tools", place))
        return f"@{part.name}"

    def _literal(self, text: str) -> str:
        pieces = filter(None, re.split(r"([\ud800-\udfff])", text))
        return " ".join(f"<[{self._tokens[one]}]>" if one in self._tokens else quoted(one) for one in pieces)

    def _through(self, marker: str, is_at_once: bool = False) -> str:
        """Any text, or none if it comes at once, and then the marker. A lazy rule ends at its first match."""
        if marker in self._tokens:
            return f"{'' if is_at_once else 'TEXT?'} {self._literal(marker)}"
        body = f"{'' if is_at_once else 'ANY'} {quoted(marker)}"
        if body not in self._lazy:
            self._lazy[body] = f"through{len(self._lazy)}"
            self.rules.append(f"{self._lazy[body]}[lazy]: {body}")
        return self._lazy[body]
