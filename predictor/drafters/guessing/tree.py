"""One request's merged tree during a step."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from predictor.drafters.base import Order
from predictor.drafters.guessing.guesser import Guesser
from predictor.state.draft import Draft


class GrowingTree:
    """A MergedTree. It starts as the request's copies alone."""

    draft: Draft
    places: Sequence[float]
    doubts: Sequence[float]

    def __init__(self, order: Order, guesser: Guesser, usual_limit: int) -> None:
        self.order, self._guesser = order, guesser
        self._limit = min(order.limit, order.request.settings.speculate_max_draft_token_num or usual_limit)
        self.regrow()

    def inform(
        self,
        place: float,
        source: str,
        row: NDArray[np.float64],
        top_count: int,
        draw_is_shared: bool = False,
    ) -> None:
        self._guesser.inform(place, source, row, top_count, draw_is_shared)

    def regrow(self) -> None:
        order, terms = self.order, self.order.terms
        least_confidence = order.request.settings.speculate_min_confidence
        self.draft, self.places, self.doubts = self._guesser.grow(
            self._limit, terms.least_chance, least_confidence, not order.takes_trees
        )
        if terms.least_margin and self.draft.margins:  # so that no source is asked beyond the cut
            weak = (n for n, margin in enumerate(self.draft.margins) if n and margin < terms.least_margin)
            self.draft = self.draft.first(next(weak, self._limit))
