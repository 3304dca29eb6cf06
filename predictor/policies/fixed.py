"""Verifies all that is proposed."""

from predictor.policies.base import DraftPolicy
from predictor.state.draft import Draft


class Fixed(DraftPolicy):
    def size(self, draft: Draft) -> int:
        return len(draft)
