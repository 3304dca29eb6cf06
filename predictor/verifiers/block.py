"""Block verification (Sun et al., 2024): judges the draft as a whole, and keeps the target's distribution."""

from collections.abc import Sequence

from predictor.arguments import GenerationSettings
from predictor.runtime.row import Row
from predictor.state.draft import Draft
from predictor.state.request import Request
from predictor.verifiers.base import Explanation, Verdict, Verifier, VerifierEntry, explained_path


class BlockVerification(Verifier):
    """A token that `rejection` would refuse may stand, if the ones after it are likelier than the drafter
    knew.
    """

    lossy = False
    top_count = 8  # which mostly hold all that top_p leaves
    takes_random_drafts = True

    def verify(self, draft: Draft, rows: Sequence[Row], request: Request) -> Verdict:
        weights = [1.0]  # weights[i] is the chance that at least i tokens stand
        for node, token in enumerate(draft.tokens):
            q = draft.distributions[node].probability(token) if draft.distributions else 1.0
            weights.append(min(1.0, weights[-1] * rows[node].probability(token) / q) if weights[-1] else 0.0)
        if weights[-1] and rows[-1].uniform() < weights[-1]:
            return Verdict(range(len(draft)), rows[-1].drawn)
        # The longest prefix that passes stands. With a weight of 1, as the empty one has, it always does.
        for count in reversed(range(len(draft))):
            if weight := weights[count]:
                other = rows[count].draw_residual((draft.distributions or draft.tokens)[count], weight)
                if other is not None:
                    return Verdict(range(count), other)
        return Verdict((), rows[0].drawn)  # p and q differ by rounding alone

    def matches_plain(self, settings: GenerationSettings) -> bool:
        return settings.greedy

    def explain_verdict(
        self, draft: Draft, rows: Sequence[Row], request: Request, verdict: Verdict
    ) -> Explanation:
        return explained_path(draft, verdict, "in the prefix that passed", "no longer prefix passed")


ENTRY = VerifierEntry.of(BlockVerification)
