"""TensorRT-LLM's relaxed acceptance: a draft token stands if it is among the best, and nearly as likely."""

from collections.abc import Sequence

from predictor.arguments import MAX_TOKENS, GenerationSettings
from predictor.options.kinds import Integer, Number
from predictor.runtime.row import Row
from predictor.state.draft import Draft
from predictor.state.request import Request
from predictor.verifiers.base import Explanation, Verdict, Verifier, VerifierEntry, explained_path


class Relaxed(Verifier):
    def __init__(
        self,
        relaxed_topk: int = 10,
        relaxed_delta: float = 0.6,
        begin_thinking_phase_token: int | None = None,
        end_thinking_phase_token: int | None = None,
    ) -> None:
        self.top_count, self.delta = relaxed_topk, relaxed_delta
        self.begin, self.end = begin_thinking_phase_token, end_thinking_phase_token

    def verify(self, draft: Draft, rows: Sequence[Row], request: Request) -> Verdict:
        delta, count = self.delta if self._is_relaxed(request.tokens) else 0, 0
        while count < len(draft) and self._stands(draft.tokens[count], rows[count], delta):
            count += 1
        return Verdict(range(count), rows[count].top_tokens[0])

    def _stands(self, token: int, row: Row, delta: float) -> bool:
        best = row.top_tokens[: self.top_count]
        chance = row.unfiltered_probability
        return token == best[0] or (token in best and delta > 0 and chance(token) >= chance(best[0]) - delta)

    def _is_relaxed(self, tokens: Sequence[int]) -> bool:
        """With neither mark, always. Otherwise while thinking, which without a first mark starts at once."""
        marks = {self.begin, self.end} - {None}
        last = next(filter(marks.__contains__, reversed(tokens)), None) if marks else None
        return last == self.begin

    def matches_plain(self, settings: GenerationSettings) -> bool:
        return settings.greedy and (self.top_count == 1 or self.delta == 0)

    def explain_verdict(
        self, draft: Draft, rows: Sequence[Row], request: Request, verdict: Verdict
    ) -> Explanation:
        def reason(node: int) -> str:
            return "top token" if draft.tokens[node] == rows[node].top_tokens[0] else "near the top"

        return explained_path(draft, verdict, reason, "too far from the top", lambda node, token: 1)


ENTRY = VerifierEntry.of(
    Relaxed,
    relaxed_topk=Integer(1, 1024),
    relaxed_delta=Number(0, 1),
    begin_thinking_phase_token=Integer(0, MAX_TOKENS),
    end_thinking_phase_token=Integer(0, MAX_TOKENS),
)
