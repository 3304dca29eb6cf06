"""Adds `strength` to the logit of each drafted token, and takes plain decoding's keyed draw.

With d the strength, no token's probability changes by more than a factor e^d, and at each position the KL
divergence from plain sampling is at most d^2 / 8. docs/verifiers/tilt.md has the proof.
"""

import math
from collections.abc import Sequence

from predictor.arguments import GenerationSettings
from predictor.options.kinds import Number
from predictor.runtime.row import Row
from predictor.state.draft import ROOT, Draft
from predictor.state.request import Request
from predictor.verifiers.base import Explanation, Verdict, Verifier, VerifierEntry, explained_path


class Tilt(Verifier):
    takes_trees = True
    top_count = 1

    def __init__(self, strength: float = 1.0) -> None:
        self.boost = math.exp(strength)
        self.lossy = strength > 0

    def verify(self, draft: Draft, rows: Sequence[Row], request: Request) -> Verdict:
        path: list[int] = []
        node = ROOT
        while True:
            row, children = rows[node + 1], draft.children(node)
            token = self._pick(row, list(children), request.settings.greedy) if self.lossy else row.drawn
            if token not in children:
                return Verdict(path, token)
            path.append(node := children[token])

    def _pick(self, row: Row, drafted: list[int], is_greedy: bool) -> int:
        # Of the tokens that are not drafted, only the plain draw can win, since the others keep their odds.
        tokens = drafted if row.drawn in drafted else [row.drawn, *drafted]
        if len(tokens) == 1:
            return row.drawn
        chance = row.unfiltered_probability if is_greedy else row.probability
        weights = [chance(token) * (self.boost if token in drafted else 1) for token in tokens]
        if is_greedy:
            return row.drawn if row.drawn in drafted else tokens[weights.index(max(weights))]
        return row.draw(tokens, weights)

    def matches_plain(self, settings: GenerationSettings) -> bool:
        return not self.lossy

    def explain_verdict(
        self, draft: Draft, rows: Sequence[Row], request: Request, verdict: Verdict
    ) -> Explanation:
        def chance(node: int, token: int) -> float:
            row, drafted = rows[node + 1], draft.children(node)
            total = 1 + (self.boost - 1) * sum(map(row.probability, drafted))
            return (
                1
                if request.settings.greedy
                else row.probability(token) * (self.boost if token in drafted else 1) / total
            )

        def reason(node: int) -> str:
            return "drawn" if draft.tokens[node] == rows[draft.parents[node] + 1].drawn else "tilted"

        return explained_path(draft, verdict, reason, "lost the draw", chance)


ENTRY = VerifierEntry.of(Tilt, strength=Number(0, 50))
