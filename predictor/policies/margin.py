"""Verifies the first guess, and each next one while the drafter is clearly decided."""

from predictor.drafters.base import Terms
from predictor.errors import PredictorError
from predictor.policies.base import DraftPolicy, PolicyEntry
from predictor.state.draft import Draft


class Margin(DraftPolicy):
    takes_trees = False

    def __init__(self, threshold: float) -> None:
        self.threshold = threshold

    def size(self, draft: Draft) -> int:
        if draft.margins is None:
            raise PredictorError("the margin policy needs Draft.margins; give them, or use another policy")
        return next((i for i in range(1, len(draft)) if draft.margins[i] < self.threshold), len(draft))

    def terms(self, is_isolated: bool) -> Terms:
        return Terms(least_margin=self.threshold)


ENTRY = PolicyEntry(
    lambda arguments: Margin(arguments.speculate_margin), options=("speculate_margin",), reads_margins=True
)
