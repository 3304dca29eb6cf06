"""Flags that give another flag's value in a file."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from predictor.options.declaration import CheckedOptions, Group
from predictor.options.kinds import Location

SUFFIX = "_file"
MOST_MIB = 64


def _holding(name: str) -> Any:
    help = f"A file that holds {name}, whose last line end is dropped. Read by the commands only."
    return Group("Input and output", "files").option(None, Location("a path"), help)


@dataclass(kw_only=True)
class TextFiles(CheckedOptions):
    prompt_file: str | None = _holding("prompt")
    prompt_template_file: str | None = _holding("prompt_template")
    system_prompt_file: str | None = _holding("system_prompt")
    json_schema_file: str | None = _holding("json_schema")
    grammar_file: str | None = _holding("grammar")
    tools_file: str | None = _holding("tools")
