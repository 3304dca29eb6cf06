"""Tokenizes references."""

from collections.abc import Sequence

from predictor.text.tokenizer import Prompt, Tokenizer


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
        return [token for token in self._tokenizer.encode(text) if token < self._vocabulary]
