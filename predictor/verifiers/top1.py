"""Accepts a draft token when it is its row's most likely one."""

from collections.abc import Sequence

from predictor.arguments import GenerationSettings
from predictor.runtime.row import Row
from predictor.state.draft import Draft
from predictor.state.request import Request
from predictor.verifiers.base import Explanation, Verdict, Verifier, VerifierEntry, explained_path, follow


class Top1(Verifier):
    takes_trees = True
    top_count = 1

    def verify(self, draft: Draft, rows: Sequence[Row], request: Request) -> Verdict:
        return follow(draft, rows, lambda row: row.top_tokens[0])

    def matches_plain(self, settings: GenerationSettings) -> bool:
        return settings.greedy

    def explain_verdict(
        self, draft: Draft, rows: Sequence[Row], request: Request, verdict: Verdict
    ) -> Explanation:
        def chance(node: int, token: int) -> float:
            row = rows[node + 1]
            return 1 if row.top_tokens[0] in draft.children(node) else row.probability(token)

        return explained_path(draft, verdict, "top token", "not the top token", chance)


ENTRY = VerifierEntry(lambda _: Top1())
