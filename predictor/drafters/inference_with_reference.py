"""PaddleNLP's n-gram drafter: copy what followed the earliest match of the last few tokens."""

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from predictor.arguments import GenerationSettings
from predictor.drafters._entry import DrafterEntry, Setup
from predictor.drafters.base import Drafter, Step
from predictor.errors import PredictorError
from predictor.state.draft import NO_DRAFT, Draft
from predictor.state.request import Request

STEP_TOKENS_VARIABLE = "INFER_WITH_REFERENCE_TOKENUM_THRESHOLD"


class Limits(NamedTuple):
    ngram_size: int
    length: int  # for a request that sets no speculate_max_draft_token_num


PADDLENLP_LIMITS = Limits(ngram_size=1, length=1)
LONG_COPY_NGRAM_SIZE = 3  # a long copy is worth a closer match


class TextIndex:
    """Where each n-gram of a text is first continued. Each new token costs `longest` dictionary writes."""

    def __init__(self, source: str, tokens: Sequence[int], longest: int) -> None:
        self.source, self.tokens, self._longest = source, tokens, longest
        self.continuations: dict[int, int] = {}
        self._indexed = 0
        self.catch_up()

    def catch_up(self) -> None:
        for position in range(self._indexed, len(self.tokens)):
            for key in self.keys(self.tokens, position):
                self.continuations.setdefault(key, position)
        self._indexed = len(self.tokens)

    def keys(self, tokens: Sequence[int], end: int) -> Iterator[int]:
        """A 64-bit hash of each n-gram that ends at `end`, shortest first."""
        key = 0
        for token in reversed(tokens[max(0, end - self._longest) : end]):
            key = hash((key, token))
            yield key


class NgramIndex:
    """The references, the prompt and the answer, searched in that order. No match or copy spans two."""

    def __init__(self, request: Request, references: Sequence[TextIndex], longest: int) -> None:
        self._request = request
        self._answer: list[int] = []
        prompt = TextIndex("prompt", request.tokens[: request.prompt_length], longest)
        self._texts = [*references, prompt, TextIndex("output", self._answer, longest)]

    def copy(self, count: int) -> Draft:
        """Up to `count` tokens that followed the longest n-gram that matches the end of the text."""
        tokens, output = self._request.tokens, self._texts[-1]
        self._answer += tokens[self._request.prompt_length + len(self._answer) :]
        output.catch_up()
        for key in reversed(list(output.keys(tokens, len(tokens)))):
            for text in self._texts:
                if (start := text.continuations.get(key)) is not None:
                    copied = text.tokens[start : start + count]
                    return Draft(copied, sources=[text.source] * len(copied))
        return NO_DRAFT


class InferenceWithReference(Drafter):
    def __init__(self, max_ngram_size: int | None, max_step_tokens: int, free_rows: int = 0) -> None:
        """Drafts fill the device's `free_rows`, except where they decide the text."""
        self.max_step_tokens = max_step_tokens
        self._isolated = Limits(max_ngram_size or PADDLENLP_LIMITS.ngram_size, PADDLENLP_LIMITS.length)
        self._usual = (
            Limits(max_ngram_size or LONG_COPY_NGRAM_SIZE, free_rows) if free_rows else self._isolated
        )
        self._indexes: dict[Request, NgramIndex] = {}
        self._lengths: dict[Request, int] = {}
        self._longest: dict[Request, int] = {}
        self._references: dict[int, TextIndex] = {}  # the latest request's, by the id of their tokens

    def start(self, request: Request, is_isolated: bool) -> None:
        known, size = self._references, self._usual.ngram_size  # one shared with the last is indexed once
        self._references = {
            id(text): known.get(id(text)) or TextIndex("reference", text, size) for text in request.references
        }
        limits = self._isolated if is_isolated else self._usual
        self._indexes[request] = NgramIndex(request, list(self._references.values()), limits.ngram_size)
        self._longest[request] = request.settings.speculate_max_draft_token_num or limits.length
        self._lengths[request] = self._longest[request]

    def propose(self, request: Request, limit: int) -> Draft:
        return self._indexes[request].copy(min(limit, self._lengths[request]))

    def observe(self, request: Request, step: Step) -> None:
        if step.draft:
            length = self._lengths[request] + (2 if len(step.path) == len(step.draft) else -1)
            self._lengths[request] = max(1, min(length, self._longest[request]))

    def release(self, request: Request) -> None:
        del self._indexes[request], self._lengths[request], self._longest[request]


def _create(setup: Setup) -> InferenceWithReference:
    step_tokens = os.environ.get(STEP_TOKENS_VARIABLE) or "128"
    if not (step_tokens.isdecimal() and len(step_tokens) < 19 and int(step_tokens)):
        raise PredictorError(
            f"{STEP_TOKENS_VARIABLE} is {step_tokens!r:.40}; set it to a whole number above 0"
        )
    ngram_size, free_rows = setup.arguments.speculate_max_ngram_size, setup.runner.ops.free_draft_rows
    return InferenceWithReference(ngram_size, int(step_tokens), free_rows)


def _verifier(settings: GenerationSettings) -> str:
    """The text is kept, unless one of PaddleNLP's own ways to ask for its verifiers is used."""
    if os.environ.get("SPECULATE_VERIFY_USE_TOPK") == "1":
        return "top1"
    if settings.speculate_verify_window is None and settings.speculate_max_candidate_len is None:
        return "exact"
    return "top1" if settings.greedy else "topp_window"


ENTRY = DrafterEntry(_create, verifier=_verifier, usual_length=PADDLENLP_LIMITS.length, gives_margins=False)
