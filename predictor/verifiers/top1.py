"""Accepts a draft token when it is its row's most likely one."""

from collections.abc import Sequence

from predictor.arguments import GenerationSettings
from predictor.runtime.row import Row
from predictor.state.draft import Draft
from predictor.state.request import Request
from predictor.verifiers.base import Verdict, Verifier, VerifierEntry, follow


class Top1(Verifier):
    takes_trees = True
    top_count = 1

    def verify(self, draft: Draft, rows: Sequence[Row], request: Request) -> Verdict:
        return follow(draft, rows, lambda row: row.top_tokens[0])

    def matches_plain(self, settings: GenerationSettings) -> bool:
        return settings.greedy


ENTRY = VerifierEntry(lambda _: Top1())
