"""Accepts any likely draft token, and a runner-up that the tokens after it bear out."""

from collections.abc import Sequence

from predictor.arguments import LONGEST_DRAFT, GenerationSettings
from predictor.runtime.row import Row
from predictor.state.draft import Draft
from predictor.state.request import Request
from predictor.verifiers.base import (
    Explanation,
    Verdict,
    Verifier,
    VerifierEntry,
    explained_path,
    window_caveat,
)


class TopPWindow(Verifier):
    def __init__(self, window: int, max_candidate_len: int) -> None:
        self.window = window
        self.top_count = max_candidate_len

    def verify(self, draft: Draft, rows: Sequence[Row], request: Request) -> Verdict:
        accepted = 0
        while accepted < len(draft) and draft.tokens[accepted] in self._candidates(rows[accepted]):
            accepted += 1
        if self._window_holds(draft.tokens[accepted:], rows[accepted:]):
            accepted += self.window + 1
        candidates = self._candidates(rows[accepted])
        return Verdict(range(accepted), rows[accepted].draw(list(candidates), list(candidates.values())))

    def _candidates(self, row: Row) -> dict[int, float]:
        """The request's filters have already cut the row at top_p."""
        top = zip(row.top_tokens[: self.top_count], row.top_probs, strict=False)
        return {token: probability for token, probability in top if probability > 0}

    def _window_holds(self, tokens: Sequence[int], rows: Sequence[Row]) -> bool:
        """Whether the first token is its row's second, and each of the next `window` is its row's first."""
        return (
            len(tokens) > self.window
            and rows[0].top_tokens[: self.top_count][1:2] == [tokens[0]]
            and all(tokens[i] == rows[i].top_tokens[0] for i in range(1, self.window + 1))
        )

    def explain_verdict(
        self, draft: Draft, rows: Sequence[Row], request: Request, verdict: Verdict
    ) -> Explanation:
        def chance(node: int, token: int) -> float:
            candidates = self._candidates(rows[node + 1]) if node + 1 == len(verdict.path) else {token: 1}
            return candidates[token] / sum(candidates.values())

        def reason(node: int) -> str:
            return "candidate" if draft.tokens[node] in self._candidates(rows[node]) else "window"

        return explained_path(draft, verdict, reason, "not a candidate", chance)


def _create(settings: GenerationSettings) -> TopPWindow:
    return TopPWindow(settings.speculate_verify_window or 2, settings.speculate_max_candidate_len or 5)


def _fill_in(settings: GenerationSettings, usual_length: int) -> dict[str, int]:
    own = _create(settings)
    filled = {"speculate_verify_window": own.window, "speculate_max_candidate_len": own.top_count}
    if settings.speculate_max_draft_token_num is None and usual_length <= own.window:
        # Drafts shrink after a miss, so one token more than the window would seldom be there.
        filled["speculate_max_draft_token_num"] = min(own.window + 3, LONGEST_DRAFT)
    return filled


ENTRY = VerifierEntry(
    _create,
    options=("speculate_verify_window", "speculate_max_candidate_len"),
    caveat=lambda settings, longest: window_caveat(_create(settings).window, longest),
    fill_in=_fill_in,
)
