"""--prompt_template: text in which {NAME} stands for a record's value."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

from predictor.errors import PredictorError
from predictor.files.json_values import json_pieces
from predictor.options.declaration import did_you_mean

_NAME = r"""[ ]*[^{}"'\s][^{}"\n]*"""
_ESCAPING = re.compile(rf"\{{\{{|\}}\}}|\{{({_NAME})\}}")  # as str.format has it
_LITERAL = re.compile(rf"\{{({_NAME})\}}")


def folded(name: str) -> str:
    """Names that differ only as people type them are one."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


def key_for(name: str, keys: Iterable[str]) -> str | None:
    keys = list(keys)
    return name if name in keys else next((key for key in keys if folded(key) == folded(name)), None)


class PromptTemplate:
    def __init__(self, text: str) -> None:
        self._text = text
        # A template that shows plain JSON can't mean "}}" as one brace.
        is_escaped = not re.search("[{}]", _ESCAPING.sub("", text))
        self._pattern = _ESCAPING if is_escaped else _LITERAL
        self.fields = list(dict.fromkeys(filter(None, self._pattern.findall(text))))
        if not self.fields:
            raise PredictorError(
                "prompt_template names no column; put one in single braces, as in {question}"
            )

    def filled(self, record: Mapping[str, Any]) -> str:
        def value(match: re.Match[str]) -> str:
            if (name := match[1]) is None:
                return match[0][0]
            if (key := name if name in record else key_for(name, record)) is None:
                hint = did_you_mean(name, list(record)) or "; add it, or change the template"
                raise PredictorError(f"prompt_template has {{{name:.80}}}, which this line lacks{hint}")
            own = record[key]
            return own if isinstance(own, str) else "" if own is None else "".join(json_pieces(own))

        return self._pattern.sub(value, self._text)
