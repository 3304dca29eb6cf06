"""An answer's text as its tokens arrive, ended by stop strings."""

from collections.abc import Collection, Sequence
from itertools import compress
from typing import Literal, NamedTuple

from predictor.errors import PredictorError
from predictor.text.tokenizer import Tokenizer


class Part(NamedTuple):
    """A piece of an answer. A call is its name, and the arguments after it are its own."""

    kind: Literal["reasoning", "content", "call", "arguments"]
    text: str
    call_id: str = ""


class TextStream:
    """The pieces it returns join to the decoded tokens, cut before the earliest stop string."""

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str] = (), continues: bool = False) -> None:
        self._stops = (stop,) if isinstance(stop, str) else tuple(stop)
        if not all(isinstance(string, str) and string for string in self._stops):
            raise PredictorError("a stop string is empty or is not text; give at least one character")
        self._tokenizer = tokenizer
        self._decoder = tokenizer.incremental_decoder(continues)
        self._held = ""  # decoded, but the beginning of a stop string: no longer than the longest
        self._is_shown: list[bool] = []  # for each of its characters
        self._released: list[str] = []
        self.stop_string: str | None = None
        self.asides: list[Part] = []  # all that is no part of the text, so far

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    @property
    def is_aside(self) -> bool:
        """Whether the next token is one of thoughts or calls."""
        return False

    @property
    def text(self) -> str:
        """Everything released so far."""
        return "".join(self._released)

    def is_stop_token(self, token: int, stop_token_ids: Collection[int]) -> bool:
        """Like a stop string, one that has text counts only in the text."""
        return token in stop_token_ids and not (self.is_aside and self._tokenizer.token_bytes(token))

    def push(self, token: int, may_stop: bool = True) -> str:
        """The text that this token makes safe to show. Nothing follows a stop string.

        Unless `may_stop`, one that this token completes is ordinary text.
        """
        if self.stopped:
            return ""
        text = self._decode(token)
        # A special token has no text, and counts only where a stop string spells it out.
        spelt = self._tokenizer.special_text(token) if self._stops else None
        hidden = spelt if spelt and any(spelt in stop for stop in self._stops) else ""
        return self._release(text, hidden, may_stop) if text or hidden else ""

    def finish(self) -> str:
        """What was held back, now that no token can follow."""
        return "" if self.stopped else self._release(self._decode_rest(), is_last=True)

    def _decode(self, token: int) -> str:
        return self._decoder.push(token)

    def _decode_rest(self) -> str:
        return self._decoder.finish()

    def _release(self, text: str, hidden: str = "", may_stop: bool = True, is_last: bool = False) -> str:
        if self._stops:
            is_shown = [*self._is_shown, *[True] * len(text), *[False] * len(hidden)]
            old, text = len(self._held), self._held + text + hidden
            starts = [(text.find(stop, max(old - len(stop) + 1, 0)), stop) for stop in self._stops]
            if found := [start for start in starts if may_stop and start[0] >= 0]:
                end, self.stop_string = min(found)
            else:
                end = len(text) if is_last else self._safe_length(text)
            self._held, self._is_shown = text[end:], is_shown[end:]
            text = "".join(compress(text[:end], is_shown))
        self._released.append(text)
        return text

    def _safe_length(self, text: str) -> int:
        """Where the longest ending of `text` that begins a stop string starts."""
        for start in range(len(text)):
            ending = text[start:]
            if any(stop.startswith(ending) for stop in self._stops):
                return start
        return len(text)
