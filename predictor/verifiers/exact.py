"""Accepts a draft token when plain decoding would have drawn it."""

from collections.abc import Sequence

from predictor.arguments import GenerationSettings
from predictor.runtime.row import Row
from predictor.state.draft import Draft
from predictor.state.request import Request
from predictor.verifiers.base import Explanation, Verdict, Verifier, VerifierEntry, explained_path, follow


class Exact(Verifier):
    lossy = False
    takes_trees = True
    top_count = 1

    def verify(self, draft: Draft, rows: Sequence[Row], request: Request) -> Verdict:
        return follow(draft, rows, lambda row: row.drawn)

    def matches_plain(self, settings: GenerationSettings) -> bool:
        return True

    def explain_verdict(
        self, draft: Draft, rows: Sequence[Row], request: Request, verdict: Verdict
    ) -> Explanation:
        return explained_path(draft, verdict, "drawn", "not drawn")


ENTRY = VerifierEntry(lambda _: Exact())
