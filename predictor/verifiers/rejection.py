"""Speculative sampling: accepts with probability min(1, p/q), which keeps the target's distribution."""

from collections.abc import Sequence

import numpy as np

from predictor.arguments import GenerationSettings
from predictor.runtime.row import Row
from predictor.state.draft import Distribution, Draft
from predictor.state.request import Request
from predictor.verifiers.base import Verdict, Verifier, VerifierEntry

ACCEPT_STREAM, REMAINDER_STREAM = 1, 2


class Rejection(Verifier):
    """p is the row's final distribution. q is what the token was drawn from: all on it, for a copy."""

    lossy = False
    top_count = 1
    takes_random_drafts = True

    def verify(self, draft: Draft, rows: Sequence[Row], request: Request) -> Verdict:
        for node, token in enumerate(draft.tokens):
            row, proposal = rows[node], draft.distributions[node] if draft.distributions else None
            q = proposal.probability(token) if proposal else 1.0
            if row.uniform(ACCEPT_STREAM) * q >= row.probability(token):
                bonus = row.drawn if request.settings.greedy else self._draw_remainder(row, token, proposal)
                return Verdict(range(node), bonus)
        return Verdict(range(len(draft)), rows[len(draft)].drawn)

    @staticmethod
    def _draw_remainder(row: Row, rejected: int, proposal: Distribution | None) -> int:
        remainder = row.probabilities()
        if proposal:
            q = proposal.probabilities()[: len(remainder)]  # the vocabularies may be padded differently
            remainder[: len(q)] -= q
        remainder[rejected] = 0
        tokens = np.flatnonzero(remainder > 0)
        # Nothing remains only if p and q differ by rounding alone.
        return row.draw(tokens, remainder[tokens], REMAINDER_STREAM) if len(tokens) else row.drawn

    def matches_plain(self, settings: GenerationSettings) -> bool:
        return settings.greedy


ENTRY = VerifierEntry(lambda _: Rejection())
