"""The settings that shape an answer: its constraint, and a chat's system prompt, thoughts and tools."""

# Group.option returns a dataclasses.field, which the linter takes for a shared default.
# ruff: noqa: RUF009

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from predictor.errors import BadSetting
from predictor.options.declaration import CheckedOptions, Group
from predictor.options.kinds import Boolean, Choice, Strings, Text
from predictor.options.layering import CONSTRAINTS
from predictor.options.structures import BoundedText, JsonObject, ToolChoice, Tools

LONGEST_PATTERN = 8192
STRUCTURE = Group("Constrained output", "answer")
CHAT = Group("Chat", "answer")
_TEMPLATES_OWN = ("messages", "tools", "add_generation_prompt")


@dataclass(kw_only=True)
class ShapeSettings(CheckedOptions):
    json_schema: Any = STRUCTURE.option(
        None,
        JsonObject(1 << 17),
        "The answer is JSON that fits this schema. Python may give a pydantic class.",
    )
    regex: str | None = STRUCTURE.option(
        None, BoundedText(LONGEST_PATTERN), "The whole answer matches this regular expression."
    )
    grammar: str | None = STRUCTURE.option(
        None, BoundedText(1 << 16), "The answer follows this grammar, in llama.cpp's GBNF or in Lark."
    )
    choices: tuple[str, ...] = STRUCTURE.option(
        (), Strings(most=8192, longest=4096), "The answer is one of these. The flag may be repeated."
    )

    system_prompt: str | None = CHAT.option(
        None, Text(), "The system message of each conversation that does not begin with one."
    )
    chat_template_kwargs: dict[str, Any] = CHAT.option(
        {}, JsonObject(1 << 20), "Variables for the chat template, such as enable_thinking."
    )
    reasoning_effort: str | None = CHAT.option(
        None,
        Choice(("none", "minimal", "low", "medium", "high", "xhigh", "max")),
        "Given to the chat template. none turns thinking off, and the others turn it on. It has no effect "
        "where the template has no such switch.",
    )
    continue_final_message: bool | None = CHAT.option(
        None,
        Boolean(),
        "Whether the answer goes on with the conversation's last message. Unless given, it does if that is "
        "the assistant's, and calls no tool.",
    )
    tools: tuple[dict[str, Any], ...] = CHAT.option(
        (), Tools(1 << 20), "The functions that the model may call."
    )
    tool_choice: Any = CHAT.option(
        "auto", ToolChoice(), "Whether the model may call a tool, must call some, or must call a given one."
    )
    parallel_tool_calls: bool = CHAT.option(True, Boolean(), "Whether an answer may hold several calls.")

    def __post_init__(self) -> None:
        if len(given := [name for name in CONSTRAINTS if getattr(self, name) not in (None, ())]) > 1:
            raise BadSetting(f"{given[0]} and {given[1]} each constrain the answer; leave one out", given[1])
        if taken := [name for name in _TEMPLATES_OWN if name in self.chat_template_kwargs]:
            raise BadSetting(
                f"chat_template_kwargs can't set {taken[0]}; leave it out", "chat_template_kwargs"
            )


def offered_tools(settings: ShapeSettings) -> list[dict[str, Any]]:
    """The functions that this answer may call."""
    choice, functions = settings.tool_choice, [tool["function"] for tool in settings.tools]
    if choice == "required" and not functions:
        raise BadSetting("tool_choice is required, but there are no tools; give some", "tool_choice")
    if isinstance(choice, str):
        return [] if choice == "none" else functions
    if named := [function for function in functions if function["name"] == choice["name"]]:
        return named
    raise BadSetting(
        f"tool_choice names {choice['name']!r:.80}, which is not among the tools; add it", "tool_choice"
    )
