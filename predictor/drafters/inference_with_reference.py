"""PaddleNLP's n-gram drafter: copy what followed the earliest match of the last few tokens."""

from collections.abc import Iterator

from predictor.drafters.base import Drafter
from predictor.state.draft import Draft
from predictor.state.request import Request


class NgramIndex:
    """Where each n-gram of a request is first continued. Each new token costs `longest` dictionary writes.

    The prompt and the answer are separate texts: no match or copy runs from one into the other.
    """

    def __init__(self, request: Request, longest: int) -> None:
        self._tokens = request.tokens
        self._prompt_length = request.prompt_length
        self._longest = longest
        self._continuations: dict[int, int] = {}
        self._indexed = 0

    def copy(self, count: int) -> list[int]:
        """Up to `count` tokens that followed the longest n-gram that matches the end of the text."""
        tokens, prompt_length = self._tokens, self._prompt_length
        for position in range(self._indexed, len(tokens)):
            for key in self._keys(position, prompt_length if position >= prompt_length else 0):
                self._continuations.setdefault(key, position)
        self._indexed = len(tokens)
        for key in reversed(list(self._keys(len(tokens), 0))):
            if (start := self._continuations.get(key)) is not None:
                return tokens[
                    start : min(start + count, prompt_length if start < prompt_length else len(tokens))
                ]
        return []

    def _keys(self, end: int, floor: int) -> Iterator[int]:
        """A 64-bit hash of each n-gram within [floor, end) that ends there, shortest first."""
        key = 0
        for token in reversed(self._tokens[max(floor, end - self._longest) : end]):
            key = hash((key, token))
            yield key


class InferenceWithReference(Drafter):
    def __init__(self, max_draft_tokens: int, max_ngram_size: int, max_step_tokens: int) -> None:
        self.max_draft_tokens = max_draft_tokens
        self.max_ngram_size = max_ngram_size
        self.max_step_tokens = max_step_tokens
        self._indexes: dict[Request, NgramIndex] = {}
        self._lengths: dict[Request, int] = {}

    def propose(self, request: Request, limit: int) -> list[int]:
        if request not in self._indexes:
            self._indexes[request] = NgramIndex(request, self.max_ngram_size)
            self._lengths[request] = self.max_draft_tokens
        return self._indexes[request].copy(min(limit, self._lengths[request]))

    def observe(self, request: Request, draft: Draft, accepted: int) -> None:
        if draft:
            length = self._lengths[request] + (2 if accepted == len(draft) else -1)
            self._lengths[request] = max(1, min(length, self.max_draft_tokens))

    def release(self, request: Request) -> None:
        self._indexes.pop(request, None)
        self._lengths.pop(request, None)
