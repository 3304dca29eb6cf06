"""What a drafter is, and what it is told."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from predictor.runtime.model_info import ModelInfo
from predictor.runtime.row import Rows
from predictor.state.draft import Draft
from predictor.state.request import Request


@dataclass(frozen=True, kw_only=True)
class Terms:
    """What the policy would pay for. A drafter may ignore these; heeding them only saves it work."""

    least_chance: float = 0.0
    """A node that is less likely than this to be emitted would not be verified."""
    least_margin: float = 0.0
    """Nor would one with a smaller margin, unless it is the first."""
    token_rate: float = 0.0
    """The tokens that a second of drafting must gain. At 0, time is free."""


@dataclass(kw_only=True)
class Order:
    """A call for one request's draft."""

    request: Request
    """The request to draft for."""
    limit: int
    """The most nodes."""
    takes_trees: bool
    """If not, all but the draft's first chain is dropped."""
    terms: Terms
    """What the policy would pay for."""


@dataclass(kw_only=True)
class Step:
    """What one pass did for one request."""

    draft: Draft
    """What was verified, which may be less than was proposed."""
    path: Sequence[int]
    """The nodes that were emitted."""
    tokens: Sequence[int]
    """All that was emitted: those nodes' tokens, then the bonus token unless the answer ended first."""
    rows: Rows
    """The target's rows, as the verifier saw them."""


class Drafter(ABC):
    """Guesses a request's next tokens. One drafter serves every request, so key any state by the request."""

    max_step_tokens: int | None = None
    """A cap on the decoding rows of one step, over the whole batch."""
    top_count: int = 1
    """How many top tokens the rows in `observe` list, at least."""

    def on_model_loaded(self, model: ModelInfo) -> None:  # noqa: B027
        """Called before it is given any request."""

    def start(self, request: Request, is_isolated: bool) -> None:  # noqa: B027
        """Called when a request's prompt has been read, before any other call about it.

        If it is isolated, its text depends on its drafts. For its seed to repeat, they must then depend on
        nothing but the request: not on timing, other requests or anything remembered from them.
        """

    @abstractmethod
    def propose(self, request: Request, limit: int) -> Draft | Sequence[int]:
        """Up to `limit` guesses at what follows `request.tokens`: a draft, or just the tokens of a chain."""

    def propose_batch(self, orders: Sequence[Order]) -> Sequence[Draft | Sequence[int]]:
        """What the engine calls. Override it to draft for a whole batch at once."""
        return [self.propose(order.request, order.limit) for order in orders]

    def observe(self, request: Request, step: Step) -> None:  # noqa: B027
        """Called after each step that added to `request.tokens`, the first and the last included."""

    def release(self, request: Request) -> None:  # noqa: B027
        """Called once when a request that was started ends or is cancelled."""

    def save(self) -> None:  # noqa: B027
        """Called as each call of the predictor ends: the time to store anything that should outlast it."""
