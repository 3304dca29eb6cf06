"""What a drafter is."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from predictor.state.draft import Draft
from predictor.state.request import Request


class Drafter(ABC):
    """Guesses a request's next tokens. One drafter serves every request, so key any state by the request."""

    max_step_tokens: int | None = None
    """A cap on the decoding rows of one step, over the whole batch."""

    @abstractmethod
    def propose(self, request: Request, limit: int) -> Draft | Sequence[int]:
        """Up to `limit` guesses at what follows `request.tokens`: a draft, or just the tokens of a chain."""

    def observe(self, request: Request, draft: Draft, accepted: int) -> None:  # noqa: B027
        """Called after each step that added to `request.tokens`, with the draft that was verified."""

    def release(self, request: Request) -> None:  # noqa: B027
        """Called once when a request ends or is cancelled, even if nothing was proposed for it."""
