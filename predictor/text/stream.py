"""An answer's text as its tokens arrive, ended by stop strings."""

from collections.abc import Sequence

from predictor.errors import PredictorError
from predictor.text.tokenizer import Tokenizer


class TextStream:
    """The pieces it returns join to the decoded tokens, cut before the earliest stop string."""

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str] = (), continues: bool = False) -> None:
        self._stops = (stop,) if isinstance(stop, str) else tuple(stop)
        if not all(isinstance(string, str) and string for string in self._stops):
            raise PredictorError("a stop string is empty or is not text; give at least one character")
        self._decoder = tokenizer.incremental_decoder(continues)
        self._held = ""  # decoded, but the beginning of a stop string: shorter than the longest of them
        self._released: list[str] = []
        self.stop_string: str | None = None

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    @property
    def text(self) -> str:
        """Everything released so far."""
        return "".join(self._released)

    def push(self, token: int) -> str:
        """The text that this token makes safe to show. Nothing follows a stop string."""
        if self.stopped:
            return ""
        text = self._decoder.push(token)
        return self._release(text, is_last=False) if text else ""

    def finish(self) -> str:
        """What was held back, now that no token can follow."""
        return "" if self.stopped else self._release(self._decoder.finish(), is_last=True)

    def _release(self, text: str, is_last: bool) -> str:
        if self._stops:
            text = self._held + text
            found = [(text.index(stop), stop) for stop in self._stops if stop in text]
            if found:
                end, self.stop_string = min(found)
            else:
                end = len(text) if is_last else self._safe_length(text)
            text, self._held = text[:end], text[end:]
        self._released.append(text)
        return text

    def _safe_length(self, text: str) -> int:
        """Where the longest ending of `text` that begins a stop string starts."""
        for start in range(len(text)):
            ending = text[start:]
            if any(stop.startswith(ending) for stop in self._stops):
                return start
        return len(text)
