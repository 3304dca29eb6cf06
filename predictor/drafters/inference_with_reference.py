"""PaddleNLP's n-gram drafter: copy what followed the earliest match of the last few tokens."""

import os
from array import array
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from predictor.arguments import GenerationSettings
from predictor.drafters._entry import DrafterEntry, Setup
from predictor.drafters._source import Source
from predictor.drafters.base import Step
from predictor.errors import PredictorError
from predictor.state.draft import NO_DRAFT, Draft
from predictor.state.request import Request
from predictor.text.references import shared_index

STEP_TOKENS_VARIABLE = "INFER_WITH_REFERENCE_TOKENUM_THRESHOLD"


class Limits(NamedTuple):
    ngram_size: int
    length: int  # for a request that sets no speculate_max_draft_token_num


PADDLENLP_LIMITS = Limits(ngram_size=1, length=1)
LONG_COPY_NGRAM_SIZE = 3  # a long copy is worth a closer match


class TextIndex:
    """Where each n-gram of a text is first continued, in one entry a token whatever the n-grams' size.

    It is a position heap: a trie of the contexts before positions, read backwards, to which each position
    adds only its first missing node. An n-gram's first position finds no node for the whole n-gram, so it
    lies on that n-gram's path.
    """

    def __init__(self, source: str, tokens: Sequence[int], longest: int) -> None:
        self.source, self._longest = source, longest
        self.tokens = array("i")
        self._children: dict[int, int] = {}  # a node is its position, and the root is 0
        self.extend(tokens)

    def extend(self, more: Sequence[int]) -> None:
        tokens, child_or_new, first = self.tokens, self._children.setdefault, len(self.tokens)
        tokens.extend(more)
        for position in range(first, len(tokens)):
            node = 0
            for before in range(position - 1, max(position - self._longest, 0) - 1, -1):
                if (node := child_or_new(tokens[before] << 32 | node, position)) == position:
                    break

    def match(self, context: Sequence[int]) -> tuple[int, int]:
        """How much of `context`, newest token first, matches, and where that is first continued."""
        best, start, node = 0, 0, 0
        for depth, token in enumerate(context, 1):
            if not (node := self._children.get(token << 32 | node, 0)):
                break
            length, most = depth, min(len(context), node)
            while length < most and self.tokens[node - 1 - length] == context[length]:
                length += 1
            if length > best:  # positions rise along a path
                best, start = length, node
            if best == len(context):
                break
        return best, start


class NgramIndex:
    """The references, the prompt and the answer, searched in that order. No match or copy spans two."""

    def __init__(self, request: Request, references: Sequence[TextIndex], longest: int) -> None:
        self._request, self._longest = request, longest
        prompt = TextIndex("prompt", request.tokens[: request.prompt_length], longest)
        self._texts = [*references, prompt, TextIndex("output", (), longest)]

    def copy(self, count: int) -> Draft:
        """Up to `count` tokens that followed the longest n-gram that matches the end of the text."""
        tokens, output = self._request.tokens, self._texts[-1]
        output.extend(tokens[self._request.prompt_length + len(output.tokens) :])
        context, best, draft = tokens[: -self._longest - 1 : -1], 0, NO_DRAFT
        for text in self._texts:
            length, start = text.match(context)
            if length > best:
                copied = text.tokens[start : start + count]
                best, draft = length, Draft(copied, sources=[text.source] * len(copied))
            if best == len(context):
                break
        return draft


class InferenceWithReference(Source):
    name = "reference"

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

    def start(self, request: Request, is_isolated: bool) -> None:
        size = self._usual.ngram_size  # an index also serves shorter n-grams
        references = [
            shared_index([text], (TextIndex, size), partial(TextIndex, "reference", text, size))
            for text in request.references
        ]
        limits = self._isolated if is_isolated else self._usual
        self._indexes[request] = NgramIndex(request, references, limits.ngram_size)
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
