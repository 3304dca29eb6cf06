"""Verifies all that is proposed."""

from predictor.policies.base import DraftPolicy, PolicyEntry
from predictor.state.draft import Draft


class Fixed(DraftPolicy):
    def size(self, draft: Draft) -> int:
        return len(draft)


ENTRY = PolicyEntry(lambda _: Fixed(), cuts=False)
