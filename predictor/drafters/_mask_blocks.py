"""Drafts with the target itself, if it was trained to fill in a block of masks (SDLM)."""

from collections.abc import Mapping
from typing import Any

from predictor.drafters.base import Drafter, Step
from predictor.errors import PredictorError
from predictor.state.draft import NO_DRAFT, Block, Draft
from predictor.state.request import Request

USUAL_SIZE, LARGEST_SIZE = 4, 256


class MaskBlocks(Drafter):
    """Without a verifier, each step is a block. With one, a block's guesses are the next step's chain."""

    def __init__(
        self, config: Mapping[str, Any], mask_token: int | None, vocabulary: int, context: int
    ) -> None:
        found = (mask_token, config.get("text_mask_token_id"), config.get("mask_token_id"))
        self.mask_token = next((token for token in found if token is not None), None)
        size = config.get("block_size")
        self._size = size if type(size) is int and 1 <= size <= LARGEST_SIZE else USUAL_SIZE
        self._vocabulary = vocabulary
        self._context = context
        self._guesses: dict[Request, list[int]] = {}

    def require_mask_token(self) -> None:
        if self.mask_token is None:
            raise PredictorError(
                "decode_strategy block_confidence needs a model that was trained to fill in masks, and this "
                "one's config names no mask token; use sampling or greedy_search, or give mask_token_id"
            )
        if not (type(self.mask_token) is int and 0 <= self.mask_token < self._vocabulary):
            raise PredictorError(
                f"the mask token is {self.mask_token!r:.40}, but the model's ids run from 0 to "
                f"{self._vocabulary - 1}; give the right mask_token_id"
            )

    def propose(self, request: Request, limit: int) -> Draft:
        if guesses := self._guesses.get(request):
            return Draft(guesses, sources=["block"] * len(guesses)).first(limit)
        # A block's rows see each other, so one that shrank at the length limit would give other tokens.
        settings = request.settings
        size = min(settings.n_future_tokens or self._size, self._context - len(request.tokens))
        is_verified = settings.speculate_verify_strategy is not None
        return Block(self.mask_token or 0, size, is_verified) if size > 1 else NO_DRAFT

    def observe(self, request: Request, step: Step) -> None:
        self._guesses[request] = [] if step.draft else [row.drawn for row in step.rows[1:]]

    def release(self, request: Request) -> None:
        self._guesses.pop(request, None)
