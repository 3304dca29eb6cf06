"""A model's tokens, as llguidance wants them."""

from collections.abc import Collection
from functools import lru_cache

from predictor.text.tokenizer import Tokenizer

_SPECIAL = b"\xff"  # llguidance's mark: only a grammar that names such a token allows it
_LONGEST_CACHED = 256


class Vocabulary:
    """Its end token is one past the model's ids, so that a model may have any number of its own."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, special: Collection[int]) -> None:
        """`special` are tokens that have text, but that are no part of a grammar's."""
        from llguidance import LLTokenizer, TokenizerWrapper

        self._tokenizer = tokenizer
        self.eos_token_id = size
        self.tokens = []
        for token in range(size):
            name = tokenizer.special_text(token)
            data = name.encode() if name else tokenizer.token_bytes(token)
            self.tokens.append(_SPECIAL + data if name or token in special else data)
        self.tokens.append(_SPECIAL + b"<[end]>")
        self._cached = lru_cache(4096)(self._encode)
        self.native = LLTokenizer(TokenizerWrapper(self))

    def __call__(self, data: bytes) -> list[int]:
        """The tokens in which forced text is written: the tokenizer's own, where they spell just that."""
        return self._cached(data) if len(data) <= _LONGEST_CACHED else self._encode(data)

    def _encode(self, data: bytes) -> list[int]:
        text = data.decode()
        tokens = self._tokenizer.encode_sequel(text)
        is_known = max(tokens, default=0) < self.eos_token_id
        if is_known and b"".join(map(self.tokens.__getitem__, tokens)) == data:
            return tokens
        # llguidance tries this function while it is being made.
        return self.native.greedy_tokenize(text) if hasattr(self, "native") else []
