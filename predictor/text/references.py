"""References: texts that an answer will probably resemble."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from predictor.errors import PredictorError
from predictor.options.kinds import is_unicode

if TYPE_CHECKING:  # a data file is checked before the tokenizer's library loads
    from predictor.text.tokenizer import Prompt, Tokenizer

MOST_CHARACTERS = 16 << 20  # of one request's references together
# The tokenizer's library takes hundreds of bytes a token. A cut within a word costs a draft at most.
_PIECE_CHARACTERS = 1 << 17


def reference_texts(value: object) -> tuple[str, ...]:
    """A string, a list of strings or None, with "\\n" line ends and without the blank ones."""
    texts = [] if value is None else [value] if isinstance(value, str) else value
    if not isinstance(texts, list | tuple) or not all(isinstance(text, str | None) for text in texts):
        raise PredictorError("reference must be a string or a list of strings")
    kept = [text for text in texts if text and not text.isspace()]
    if sum(map(len, kept)) > MOST_CHARACTERS:
        raise PredictorError(
            f"reference is over the limit of {MOST_CHARACTERS} characters; give only the relevant part"
        )
    if not all(map(is_unicode, kept)):
        raise PredictorError("reference holds half of a surrogate pair, such as a cut emoji; remove it")
    return tuple(text.removeprefix("\ufeff").replace("\r\n", "\n") for text in kept)


class ReferenceEncoder:
    """References that one request shares with the next are tokenized once."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._last: dict[str, list[int]] = {}

    def encode(self, texts: Sequence[str], prompt: Prompt) -> list[list[int]]:
        # A model tends to answer a prompt that has CRLF in kind, but not always; so both spellings are kept.
        contents = [prompt] if isinstance(prompt, str) else [str(message["content"]) for message in prompt]
        if texts and any("\r\n" in content for content in contents):
            texts = [*(text.replace("\n", "\r\n") for text in texts), *texts]
        self._last = {text: self._last.get(text) or self._tokenize(text) for text in texts}
        return list(self._last.values())

    def _tokenize(self, text: str) -> list[int]:
        pieces = (text[start : start + _PIECE_CHARACTERS] for start in range(0, len(text), _PIECE_CHARACTERS))
        return [
            token for piece in pieces for token in self._tokenizer.encode(piece) if token < self._vocabulary
        ]
