"""The result of one request."""

from dataclasses import dataclass, field
from typing import Literal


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
class Generation:
    """The full result of one request."""

    text: str = ""
    """The answer, up to any stop string."""
    token_ids: list[int] = field(default_factory=list)
    """The answer's tokens, with the end token if one came."""
    logprobs: list[float] = field(default_factory=list)
    """One for each token, of the model's own distribution."""
    finish_reason: Literal["stop", "length", "error"]
    """It is "stop" at an end token or a stop string, and "length" at `max_length` or the context's end."""
    error: str | None = None
    """Why there is no answer, if `finish_reason` is "error"."""
    prompt_was_cut: bool = False
    """Whether the prompt lost its beginning to fit `src_length`."""
    stats: Stats = field(default_factory=Stats)
    """Its counts and times."""
