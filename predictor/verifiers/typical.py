"""Medusa's typical acceptance: a draft token stands if it is likely enough, for the row's entropy."""

import math
from collections.abc import Sequence

from predictor.arguments import GenerationSettings
from predictor.options.kinds import Boolean, Number
from predictor.runtime.row import Row
from predictor.state.draft import ROOT, Draft
from predictor.state.request import Request
from predictor.verifiers.base import Explanation, Verdict, Verifier, VerifierEntry, explained_path


class Typical(Verifier):
    takes_trees = True
    top_count = 8  # which mostly hold all that top_p leaves, and so give the entropy

    def __init__(
        self, posterior_threshold: float = 0.09, posterior_alpha: float = 0.3, fast: bool = True
    ) -> None:
        self.threshold, self.alpha, self.is_fast = posterior_threshold, posterior_alpha, fast

    def verify(self, draft: Draft, rows: Sequence[Row], request: Request) -> Verdict:
        scores = {ROOT: (0, 0.0)}  # of each accepted path: the longest wins, and then the likeliest
        for node, (parent, token) in enumerate(zip(draft.parents, draft.tokens, strict=True)):
            if (
                parent in scores
                and (p := rows[parent + 1].probability(token)) > 0
                and (p > self.threshold or p > self._bar(rows[parent + 1]))
            ):
                scores[node] = (scores[parent][0] + 1, scores[parent][1] + math.log(p))
        last = max(scores, key=scores.__getitem__)
        closers = self._closers(rows[last + 1])
        bonus = rows[last + 1].draw(list(closers), list(closers.values()))
        return Verdict(() if last == ROOT else draft.paths[last], bonus)

    def _bar(self, row: Row) -> float:
        return min(self.threshold, self.alpha * math.exp(-row.entropy))

    def _closers(self, row: Row) -> dict[int, float]:
        """What the bonus token is drawn from."""
        if self.is_fast:
            return {row.top_tokens[0]: 1}
        tokens, chances = row.support()
        is_over = chances > self._bar(row)
        return dict(zip(tokens[is_over].tolist(), chances[is_over].tolist(), strict=True)) or {
            row.top_tokens[0]: 1
        }

    def matches_plain(self, settings: GenerationSettings) -> bool:
        return settings.greedy

    def explain_verdict(
        self, draft: Draft, rows: Sequence[Row], request: Request, verdict: Verdict
    ) -> Explanation:
        last = [ROOT, *verdict.path][-1]

        def chance(node: int, token: int) -> float:
            closers = self._closers(rows[node + 1]) if node == last else {token: 1}
            return closers[token] / sum(closers.values())

        return explained_path(draft, verdict, "over the bar", "under the bar", chance)


ENTRY = VerifierEntry.of(
    Typical, posterior_threshold=Number(0, 1), posterior_alpha=Number(0, 1000), fast=Boolean()
)
