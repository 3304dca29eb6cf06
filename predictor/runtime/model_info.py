"""What a plug-in is told about the model."""

from collections.abc import Iterable
from dataclasses import dataclass

from predictor.text.tokenizer import Tokenizer as WholeTokenizer


class Tokenizer:
    """The model's tokenizer."""

    def __init__(self, inner: WholeTokenizer) -> None:
        self._inner = inner

    def encode(self, text: str) -> list[int]:
        """The tokens of this text alone: no template, and no start token."""
        return self._inner.encode(text)

    def decode(self, tokens: Iterable[int]) -> str:
        """The text that these tokens add to an answer. A special token adds none."""
        return self._inner.decode(tokens)

    def token_bytes(self, token: int) -> bytes:
        """What one token adds, which may be part of a character."""
        return self._inner.token_bytes(token)


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """The target, as a plug-in's `on_model_loaded` gets it."""

    tokenizer: Tokenizer
    """The same as `Predictor.tokenizer`."""
    vocab_size: int
    """The length of a row. Token ids are below it."""
    hidden_size: int
    """The width of its hidden states."""
    num_layers: int
    """How many layers it has."""
    context_length: int
    """The most tokens in a prompt and its answer together."""
    end_token_ids: frozenset[int]
    """The tokens that end an answer."""
