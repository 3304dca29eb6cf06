"""PaddleNLP's n-gram drafter: copy what followed the earliest match of the last few tokens."""

import os
from collections.abc import Iterator, Sequence

from predictor.drafters._entry import DrafterEntry, Setup
from predictor.drafters.base import Drafter, Step
from predictor.errors import PredictorError
from predictor.state.draft import NO_DRAFT, Draft
from predictor.state.request import Request

STEP_TOKENS_VARIABLE = "INFER_WITH_REFERENCE_TOKENUM_THRESHOLD"
USUAL_LENGTH = 1


class NgramIndex:
    """Where each n-gram of a request is first continued. Each new token costs `longest` dictionary writes.

    The references, the prompt and the answer are separate texts, searched in that order: no match or copy
    runs from one into the next.
    """

    def __init__(self, request: Request, longest: int) -> None:
        self._request = request
        self._longest = longest
        self._answer: list[int] = []
        self._texts = [("reference", text) for text in request.references]
        self._texts += [("prompt", request.tokens[: request.prompt_length]), ("output", self._answer)]
        self._continuations: dict[int, tuple[int, int]] = {}  # to a text and a position in it
        for text in range(len(self._texts)):
            self._index(text, 0)

    def copy(self, count: int) -> Draft:
        """Up to `count` tokens that followed the longest n-gram that matches the end of the text."""
        tokens, indexed = self._request.tokens, len(self._answer)
        self._answer += tokens[self._request.prompt_length + indexed :]
        self._index(len(self._texts) - 1, indexed)
        for key in reversed(list(self._keys(tokens, len(tokens)))):
            if found := self._continuations.get(key):
                (source, text), start = self._texts[found[0]], found[1]
                copied = text[start : start + count]
                return Draft(copied, sources=[source] * len(copied))
        return NO_DRAFT

    def _index(self, text: int, first: int) -> None:
        _, tokens = self._texts[text]
        for position in range(first, len(tokens)):
            place = (text, position)
            for key in self._keys(tokens, position):
                self._continuations.setdefault(key, place)

    def _keys(self, tokens: Sequence[int], end: int) -> Iterator[int]:
        """A 64-bit hash of each n-gram that ends at `end`, shortest first."""
        key = 0
        for token in reversed(tokens[max(0, end - self._longest) : end]):
            key = hash((key, token))
            yield key


class InferenceWithReference(Drafter):
    def __init__(self, max_ngram_size: int, max_step_tokens: int) -> None:
        self.max_ngram_size = max_ngram_size
        self.max_step_tokens = max_step_tokens
        self._indexes: dict[Request, NgramIndex] = {}
        self._lengths: dict[Request, int] = {}

    @staticmethod
    def _longest(request: Request) -> int:
        return request.settings.speculate_max_draft_token_num or USUAL_LENGTH

    def start(self, request: Request, is_isolated: bool) -> None:
        self._indexes[request] = NgramIndex(request, self.max_ngram_size)
        self._lengths[request] = self._longest(request)

    def propose(self, request: Request, limit: int) -> Draft:
        return self._indexes[request].copy(min(limit, self._lengths[request]))

    def observe(self, request: Request, step: Step) -> None:
        if step.draft:
            length = self._lengths[request] + (2 if len(step.path) == len(step.draft) else -1)
            self._lengths[request] = max(1, min(length, self._longest(request)))

    def release(self, request: Request) -> None:
        del self._indexes[request], self._lengths[request]


def _create(setup: Setup) -> InferenceWithReference:
    step_tokens = os.environ.get(STEP_TOKENS_VARIABLE) or "128"
    if not (step_tokens.isdecimal() and len(step_tokens) < 19 and int(step_tokens)):
        raise PredictorError(
            f"{STEP_TOKENS_VARIABLE} is {step_tokens!r:.40}; set it to a whole number above 0"
        )
    return InferenceWithReference(setup.arguments.speculate_max_ngram_size or 1, int(step_tokens))


def _verifiers() -> tuple[str, str]:
    """As PaddleNLP documents."""
    return "top1" if os.environ.get("SPECULATE_VERIFY_USE_TOPK") == "1" else "topp_window", "top1"


ENTRY = DrafterEntry(_create, verifiers=_verifiers, usual_length=USUAL_LENGTH, gives_margins=False)
