"""The one interface of the built-in sources of guesses: copies, a draft model, a draft head and masks."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from predictor.drafters.base import Drafter, Order, Terms
from predictor.runtime.hidden_states import HiddenStates
from predictor.state.draft import UNRATED, Draft, as_draft, first_chain
from predictor.state.request import Request


class Chunk(NamedTuple):
    """Tokens of a request that the target has just read: its prompt's, or any after a preemption."""

    request: Request
    start: int
    end: int
    hidden: HiddenStates | None  # their rows, if the runner taps any
    is_isolated: bool = False  # as in `Drafter.start`; known only where there are such rows


class MergedTree(Protocol):
    """One request's tree in `auto`, which holds the best guesses of every source."""

    order: Order
    draft: Draft
    # For the committed text and then each node: a name for the place, which outlasts regrowing, and the
    # chance that no guess there is right, or 0 where a source has spoken.
    places: Sequence[float]
    doubts: Sequence[float]

    def inform(
        self,
        place: float,
        source: str,
        row: NDArray[np.float64],
        top_count: int,
        draw_is_shared: bool = False,
    ) -> None:
        """Adds a source's row, as `Ops.sample` gives it, to the evidence. At one place the last source
        counts.
        """

    def regrow(self) -> None: ...


class Source(Drafter):
    """A drafter that reads along with the target, and can draft alone or add its guesses to a shared tree."""

    name: str  # of its guesses, in traces

    def read(self, chunks: Sequence[Chunk]) -> None:
        """Called after each pass that had prefill chunks. Those of a prompt come before `start`."""

    def lookahead(self, request: Request) -> int:
        """The most slots after the request's text that it writes while drafting.

        An isolated request is sure of that many, so that its drafts don't depend on the room in the cache.
        """
        return 0

    def add_guesses(self, trees: Sequence[MergedTree]) -> None:
        """Unless it knows better, a source offers the chain that it would draft alone, while it stays in the
        tree.
        """
        for tree, proposal in zip(trees, self.propose_batch([tree.order for tree in trees]), strict=True):
            chain, place = first_chain(as_draft(proposal)), tree.places[0]
            for token, confidence in zip(
                chain.tokens, chain.confidences or [UNRATED] * len(chain), strict=True
            ):
                tree.inform(place, self.name, np.array([(token, 1.0, np.log(max(confidence, 1e-9)))] * 2), 1)
                tree.regrow()
                if (
                    place not in tree.places
                    or (child := tree.draft.child(tree.places.index(place) - 1, token)) is None
                ):
                    break
                place = tree.places[child + 1]


class BatchSource(Source):
    """One whose work is in `propose_batch`."""

    def propose(self, request: Request, limit: int) -> Draft | Sequence[int]:
        return self.propose_batch([Order(request=request, limit=limit, takes_trees=True, terms=Terms())])[0]

    @abstractmethod
    def propose_batch(self, orders: Sequence[Order]) -> Sequence[Draft]: ...
