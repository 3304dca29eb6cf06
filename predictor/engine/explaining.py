"""Why a step emitted what it did, and how far that is from plain decoding. For traces and measurements."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from predictor.runtime.row import Row
from predictor.state.draft import ROOT, Draft
from predictor.verifiers.base import Explanation, Verdict


class Account(NamedTuple):
    """Each list has an item for each token of the verdict. The answer may have ended before the last."""

    reasons: Mapping[int, str]  # by node, where the verifier gives one
    plain_chances: list[float] | None  # with which plain decoding emits it; None if the rows were not its own
    chances: list[float] | None  # with which the verifier did; None if it doesn't say


def account_of(
    draft: Draft, rows: Sequence[Row] | None, verdict: Verdict, explanation: Explanation, is_lossy: bool
) -> Account:
    """`rows` are plain decoding's. Raises ValueError if a verifier's explanation makes no sense."""
    tokens = [*(draft.tokens[node] for node in verdict.path), verdict.token]
    nodes = [ROOT, *verdict.path]
    plain = (
        None
        if rows is None
        else [rows[node + 1].probability(token) for node, token in zip(nodes, tokens, strict=True)]
    )
    chances = None if explanation.chances is None else [float(chance) for chance in explanation.chances]
    if chances is not None and (len(chances) != len(tokens) or not all(0 <= one < 1.001 for one in chances)):
        raise ValueError(f"it gave {chances} as the chances of {len(tokens)} tokens")
    reasons = {node: str(reason) for node, reason in explanation.reasons.items() if node in range(len(draft))}
    return Account(reasons, plain, chances if is_lossy else plain)
