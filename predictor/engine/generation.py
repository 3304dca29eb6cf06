"""The result of one request."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from predictor.text.stream import Part


@dataclass(kw_only=True)
class Stats:
    """The work that went into one answer."""

    prompt_tokens: int = 0
    """The prompt's length, with its template and after any cut."""
    steps: int = 0
    """Passes that emitted a token."""
    drafted: int = 0
    """Draft tokens that were verified."""
    accepted: int = 0
    """Draft tokens that were emitted."""
    prefill_s: float = 0.0
    """Seconds in the engine up to the first token, not counting the wait for a place in the batch."""
    decode_s: float = 0.0
    """Seconds in the engine after the first token."""


@dataclass(kw_only=True)
class ToolCall:
    """A function that the model asks its caller to run."""

    id: str
    """For the `tool_call_id` of the message with its result."""
    name: str
    """One of the tools'."""
    arguments: str
    """A JSON object, which is unfinished only if the answer was cut."""


@dataclass(kw_only=True)
class Score:
    """How likely the model finds a text."""

    token_ids: list[int]
    """The tokens that were scored."""
    logprobs: list[float]
    """One for each, of the model's own distribution."""
    top_logprobs: list[dict[int, float]]
    """For each, the most likely tokens in its place, best first."""


@dataclass(kw_only=True)
class Generation:
    """The full result of one request."""

    text: str = ""
    """The answer, up to any stop string, without thoughts and tool calls."""
    reasoning: str = ""
    """What the model thought before it answered."""
    tool_calls: list[ToolCall] = field(default_factory=list)
    """The calls that it made."""
    token_ids: list[int] = field(default_factory=list)
    """The answer's tokens, with the end token if one came."""
    logprobs: list[float] = field(default_factory=list)
    """One for each token, of the model's own distribution."""
    finish_reason: Literal["stop", "length", "error"]
    """It is "stop" at an end token, a stop string or a grammar's end, and "length" at `max_length` or the
    context's end.
    """
    error: str | None = None
    """Why there is no answer, if `finish_reason` is "error"."""
    prompt_was_cut: bool = False
    """Whether the prompt lost its beginning to fit `src_length`."""
    stats: Stats = field(default_factory=Stats)
    """Its counts and times."""

    @property
    def message(self) -> dict[str, Any]:
        """The answer as OpenAI's message, to add to the conversation."""
        return assistant_message(self.text, self.reasoning, self.tool_calls)


def thoughts_and_calls(parts: Iterable[Part]) -> tuple[str, list[ToolCall]]:
    thoughts, calls = [], []
    for part in parts:
        if part.kind == "reasoning":
            thoughts.append(part.text)
        elif part.kind == "call":
            calls.append(ToolCall(id=part.call_id, name=part.text, arguments=""))
        elif part.kind == "arguments":
            calls[-1].arguments += part.text
    return "".join(thoughts), calls


def assistant_message(text: str, reasoning: str, calls: list[ToolCall]) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": text or (None if calls else "")}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in calls
        ]
    return message
