"""FLy: a mismatch stands where the model was unsure, if the tokens after it all match."""

import math
from collections.abc import Sequence

from predictor.arguments import LONGEST_DRAFT, GenerationSettings
from predictor.options.kinds import Integer, Number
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

USUAL_DRAFT = 15


class Fly(Verifier):
    top_count = 3

    def __init__(self, entropy_thre: float = 0.3, win_len: int = 6) -> None:
        self.least_entropy, self.window = entropy_thre, win_len

    def verify(self, draft: Draft, rows: Sequence[Row], request: Request) -> Verdict:
        def matches(node: int) -> bool:
            return _matches(draft.tokens[node], rows[node])

        count = 0
        while count < len(draft) and (
            matches(count)
            or (
                self._may_stand(count, draft, rows)
                and all(map(matches, range(count + 1, count + self.window)))
            )
        ):
            count += 1
        row = rows[count]
        if count == len(draft) or row.drawn != draft.tokens[count]:
            return Verdict(range(count), row.drawn)
        other = row.draw_residual(row.drawn)
        return Verdict(range(count), row.drawn if other is None else other)

    def _may_stand(self, node: int, draft: Draft, rows: Sequence[Row]) -> bool:
        entropy = -sum(p * math.log(p) for p in rows[node].raw_top_probs[:3] if p > 0)
        return node < len(draft) - self.window and entropy >= self.least_entropy

    def explain_verdict(
        self, draft: Draft, rows: Sequence[Row], request: Request, verdict: Verdict
    ) -> Explanation:
        def standing(count: int) -> float:
            """The chance that the first `count` tokens stand."""
            runs = [0.0] * (self.window - 1) + [1.0]  # by how many matches follow, up to the window's
            for node in reversed(range(min(count + self.window, len(draft)))):
                match, may_stand = (
                    _match_chance(draft.tokens[node], rows[node]),
                    self._may_stand(node, draft, rows),
                )
                missed = (1 - match) * (sum(runs) if node >= count else runs[-1] * may_stand)
                runs = [missed, *(match * run for run in runs)]
                runs[-2:] = [sum(runs[-2:])]
            return sum(runs)

        def chance(node: int, token: int) -> float:
            row = rows[node + 1]
            if node + 1 == len(draft):
                return row.probability(token)
            stands, drafted = standing(node + 2) / standing(node + 1), draft.tokens[node + 1]
            return (
                stands
                if token == drafted
                else (1 - stands) * row.probability(token) / (1 - row.probability(drafted))
            )

        def reason(node: int) -> str:
            return "match" if _matches(draft.tokens[node], rows[node]) else "window"

        return explained_path(draft, verdict, reason, "mismatch", chance)


def _match_chance(token: int, row: Row) -> float:
    """That either of two draws is the token."""
    return 1 - (1 - row.probability(token)) ** 2


def _matches(token: int, row: Row) -> bool:
    """Not by `drawn`: the rule looks beyond where it cuts, so it needs noise that is new in each step."""
    chance = _match_chance(token, row)
    return chance == 1 or (chance > 0 and row.uniform() < chance)


def _fill_in(settings: GenerationSettings, usual_length: int) -> dict[str, int]:
    window = _window(settings)
    if settings.speculate_max_draft_token_num is None and usual_length <= window:
        return {"speculate_max_draft_token_num": min(max(USUAL_DRAFT, 2 * window), LONGEST_DRAFT)}
    return {}


def _window(settings: GenerationSettings) -> int:
    return Fly(**ENTRY.checked("fly", settings.speculate_verify_options)).window


ENTRY: VerifierEntry = VerifierEntry.of(
    Fly, entropy_thre=Number(0, 100), win_len=Integer(1, LONGEST_DRAFT)
)._replace(caveat=lambda settings, longest: window_caveat(_window(settings), longest), fill_in=_fill_in)
