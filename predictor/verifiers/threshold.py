"""SGLang's two thresholds: a draft token's chance is divided by one, and from the other on it is certain."""

from collections.abc import Sequence
from itertools import accumulate

from predictor.arguments import GenerationSettings
from predictor.options.kinds import Number
from predictor.runtime.row import Row
from predictor.state.draft import ROOT, Draft
from predictor.state.request import Request
from predictor.verifiers.base import Explanation, Verdict, Verifier, VerifierEntry, explained_path

STREAM = 1


class Threshold(Verifier):
    takes_trees = True
    top_count = 1

    def __init__(self, threshold_single: float = 1.0, threshold_acc: float = 1.0) -> None:
        self.single, self.accumulated = threshold_single, threshold_acc
        self.lossy = (threshold_single, threshold_acc) != (1, 1)

    def verify(self, draft: Draft, rows: Sequence[Row], request: Request) -> Verdict:
        path: list[int] = []
        node = ROOT
        while True:
            row, children = rows[node + 1], draft.children(node)
            token = row.drawn if self.matches_plain(request.settings) else self._pick(row, list(children))
            if token not in children:
                return Verdict(path, token)
            path.append(node := children[token])

    def _pick(self, row: Row, drafted: list[int]) -> int:
        """The uniform number comes from where the plain draw falls among the siblings. So if none stands,
        that draw is of another token, and is just the draw without them that the rule asks for.
        """
        edges = [0, *accumulate(map(row.probability, drafted)), 1]
        place = drafted.index(row.drawn) if row.drawn in drafted else len(drafted)
        u = edges[place] + (edges[place + 1] - edges[place]) * row.uniform(STREAM) if drafted else 1
        return next((token for token, bar in self._bars(row, drafted).items() if u <= bar), row.drawn)

    def _bars(self, row: Row, drafted: list[int]) -> dict[int, float]:
        """For each sibling, the chance that it or an earlier one stands."""
        bars, total, bar = {}, 0.0, 0.0
        for token in drafted:
            total += (p := row.probability(token))
            bars[token] = bar = 1 if p >= self.single else min(max(bar, total / self.accumulated), 1)
        return bars

    def matches_plain(self, settings: GenerationSettings) -> bool:
        return settings.greedy or not self.lossy

    def explain_verdict(
        self, draft: Draft, rows: Sequence[Row], request: Request, verdict: Verdict
    ) -> Explanation:
        def chance(node: int, token: int) -> float:
            row, drafted = rows[node + 1], list(draft.children(node))
            bars = [0, *self._bars(row, drafted).values()]
            if token in drafted:
                return bars[drafted.index(token) + 1] - bars[drafted.index(token)]
            return (
                (1 - bars[-1]) * row.probability(token) / max(1 - sum(map(row.probability, drafted)), 1e-30)
            )

        def reason(node: int) -> str:
            row, token = rows[draft.parents[node] + 1], draft.tokens[node]
            return (
                "drawn"
                if token == row.drawn
                else "certain"
                if row.probability(token) >= self.single
                else "lenient"
            )

        return explained_path(draft, verdict, reason, "lost the draw", chance)


ENTRY = VerifierEntry.of(Threshold, threshold_single=Number(0, 1), threshold_acc=Number(1e-6, 1))
