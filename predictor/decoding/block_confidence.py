"""Drafts with the target itself, if it was trained to fill in a block of masks (SDLM), and keeps the leading
tokens that it is sure of. Nothing checks them, unless the request names a verifier.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from predictor.arguments import GenerationSettings
from predictor.decoding.base import DecodingEntry
from predictor.drafters._entry import Setup
from predictor.drafters._source import Source
from predictor.drafters.base import Step
from predictor.errors import PredictorError
from predictor.runtime.row import Row
from predictor.state.draft import NO_DRAFT, Draft, View
from predictor.state.long_rope import LongRope
from predictor.state.request import Request
from predictor.verifiers.base import Verdict, Verifier

USUAL_SIZE, LARGEST_SIZE = 4, 256


class MaskBlock(Draft):
    """Masks for the model to fill in. With a second copy of the last token before them, they see each other.

    Row i predicts the i-th next token. If the block `is_verified`, row 0 is that of the last token's first
    copy, as in plain decoding, and the others are only guesses.
    """

    def __init__(self, last_token: int, mask_token: int, size: int, is_verified: bool) -> None:
        super().__init__([mask_token] * (size - 1))
        self._last_token = last_token
        self._is_verified = is_verified

    @property
    def fed(self) -> Sequence[int]:
        return (self._last_token, *self.tokens)

    def views(self, end: int) -> list[View]:
        slots = range(end, end + len(self.fed))
        return [(slot - 1, end - 1, slots) for slot in slots]

    def scored_rows(self, end: int, count: int) -> Iterable[int]:
        return (end - count - self._is_verified, *range(end - count + 1, end))

    def filled(self, rows: Sequence[Row]) -> Draft:
        if self._is_verified:
            return NO_DRAFT
        return Draft([row.drawn for row in rows[:-1]], sources=["block"] * len(self))


class Masks(Source):
    """Without a verifier, each step is a block. With one, a block's guesses are the next step's chain."""

    name = "block"

    def __init__(self, mask_token: int, size: int, context: int, long_rope: LongRope) -> None:
        self._mask_token, self._size, self._context = mask_token, size, context
        self._long_rope = long_rope
        self._guesses: dict[Request, list[int]] = {}

    def propose(self, request: Request, limit: int) -> Draft:
        if guesses := self._guesses.get(request):
            return Draft(guesses, sources=[self.name] * len(guesses)).first(limit)
        # A block's rows see each other, so one that shrank at the length limit would give other tokens.
        settings, length = request.settings, len(request.tokens)
        room = min(self._context - length, 1 + self._long_rope.reach(length))
        size = min(settings.n_future_tokens or self._size, room)
        is_verified = settings.speculate_verify_strategy is not None
        return MaskBlock(request.tokens[-1], self._mask_token, size, is_verified) if size > 1 else NO_DRAFT

    def observe(self, request: Request, step: Step) -> None:
        self._guesses[request] = [] if step.draft else [row.drawn for row in step.rows[1:]]

    def release(self, request: Request) -> None:
        self._guesses.pop(request, None)


class BlockConfidence(Verifier):
    """The draft is the draws of all the block's rows but the last. The last token kept is the bonus one."""

    top_count = 1

    def verify(self, draft: Draft, rows: Sequence[Row], request: Request) -> Verdict:
        settings, sure = request.settings, 0
        while sure < len(rows) and confidence(rows[sure], settings) > settings.confidence_threshold:
            sure += 1
        last = max(sure, 1) - 1
        return Verdict(range(last), rows[last].drawn)


def confidence(row: Row, settings: GenerationSettings) -> float:
    """A greedy request's final distribution is all on one token, so it is judged by the model's own."""
    if settings.confidence_measure == "prob_conf":
        return math.exp(row.raw_logprob(row.drawn)) if settings.greedy else row.probability(row.drawn)
    whole = np.exp(row.raw_logprobs()) if settings.greedy else row.probabilities()
    possible = whole[whole > 0]
    return float(1 + np.sum(possible * np.log(possible)) / math.log(len(whole)))


def _create(setup: Setup, config: Mapping[str, Any]) -> Masks:
    model = setup.runner.model
    if not model.takes_trees:
        raise PredictorError(
            "decode_strategy block_confidence needs our own decoder, which lacks this model's family; "
            "use sampling or greedy_search"
        )
    if model.state_shape:
        raise PredictorError(
            "decode_strategy block_confidence needs rows that see each other, and this model's recurrent "
            "layers see only the past; use sampling or greedy_search"
        )
    found = (setup.arguments.mask_token_id, config.get("text_mask_token_id"), config.get("mask_token_id"))
    mask_token, size = next((token for token in found if token is not None), None), config.get("block_size")
    if mask_token is None:
        raise PredictorError(
            "decode_strategy block_confidence needs a model that was trained to fill in masks, and this "
            "one's config names no mask token; use sampling or greedy_search, or give mask_token_id"
        )
    if not (type(mask_token) is int and 0 <= mask_token < model.config.vocab_size):
        raise PredictorError(
            f"the mask token is {mask_token!r:.40}, but the model's ids run from 0 to "
            f"{model.config.vocab_size - 1}; give the right mask_token_id"
        )
    return Masks(
        mask_token,
        size if type(size) is int and 1 <= size <= LARGEST_SIZE else USUAL_SIZE,
        setup.runner.context,
        setup.runner.long_rope,
    )


ENTRY = DecodingEntry(
    _create, BlockConfidence, "blocks of masks", "kept by their confidence and not verified"
)
