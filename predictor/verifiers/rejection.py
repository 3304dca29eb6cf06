"""Speculative sampling: accepts with probability min(1, p/q), which keeps the target's distribution."""

from collections.abc import Sequence

from predictor.arguments import GenerationSettings
from predictor.runtime.row import Row
from predictor.state.draft import Draft
from predictor.state.request import Request
from predictor.verifiers.base import Explanation, Verdict, Verifier, VerifierEntry, explained_path


class Rejection(Verifier):
    """p is the row's final distribution. q is what the token was drawn from: all on it, for a copy."""

    lossy = False
    top_count = 8  # which mostly hold all that top_p leaves
    takes_random_drafts = True

    def verify(self, draft: Draft, rows: Sequence[Row], request: Request) -> Verdict:
        for node, token in enumerate(draft.tokens):
            row, q = rows[node], draft.distributions[node].probability(token) if draft.distributions else 1.0
            if row.uniform() * q >= row.probability(token):
                other = row.draw_residual((draft.distributions or draft.tokens)[node])
                # Nothing is left only if p and q differ by rounding alone.
                return Verdict(range(node), row.drawn if other is None else other)
        return Verdict(range(len(draft)), rows[len(draft)].drawn)

    def matches_plain(self, settings: GenerationSettings) -> bool:
        return settings.greedy

    def explain_verdict(
        self, draft: Draft, rows: Sequence[Row], request: Request, verdict: Verdict
    ) -> Explanation:
        return explained_path(draft, verdict, "u < p / q", "u >= p / q")


ENTRY = VerifierEntry(lambda _: Rejection())
