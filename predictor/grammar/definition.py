"""A grammar as llguidance takes it, and the one that a request's settings ask for."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from predictor.errors import BadSetting
from predictor.grammar.schemas import prepared
from predictor.options.answer_shape import ShapeSettings


class Subgrammar(NamedTuple):
    name: str  # by which Lark refers to it, after an @
    body: str | dict[str, Any]  # Lark, or a JSON schema
    setting: str  # that it comes from
    place: str = ""  # within that setting, for errors


Grammar = Sequence[Subgrammar]  # the first is the start


def as_text(grammar: Grammar) -> str:
    parts = [
        {"name": part.name, "lark_grammar" if isinstance(part.body, str) else "json_schema": part.body}
        for part in grammar
    ]
    return json.dumps({"grammars": parts}, ensure_ascii=False, separators=(",", ":"))


def quoted(text: str) -> str:
    """As a literal of Lark."""
    return json.dumps(text)


def answer_grammar(settings: ShapeSettings) -> Subgrammar | None:
    if settings.json_schema is not None:
        return Subgrammar("answer", prepared(settings.json_schema), "json_schema")
    if settings.choices:
        listed = " | ".join(map(quoted, settings.choices))
        return Subgrammar("answer", f"start: CHOICE\nCHOICE: {listed}", "choices")
    if settings.regex is not None:
        from llguidance import regex_to_lark

        return Subgrammar("answer", f"start: /{regex_to_lark(settings.regex)}/", "regex")
    if settings.grammar is not None:
        from llguidance.gbnf_to_lark import any_to_lark

        try:
            return Subgrammar("answer", any_to_lark(settings.grammar), "grammar")
        except Exception as error:  # it raises no narrower kind
            cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
            message = f"grammar is not valid GBNF ({' '.join(cause.split()):.300}); mend it"
            raise BadSetting(message, "grammar") from None
    return None
