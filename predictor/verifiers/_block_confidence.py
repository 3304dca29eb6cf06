"""Keeps the leading tokens of a filled block that the model is sure of. Nothing checks them."""

import math
from collections.abc import Sequence

import numpy as np

from predictor.arguments import GenerationSettings
from predictor.runtime.row import Row
from predictor.state.draft import Draft
from predictor.state.request import Request
from predictor.verifiers.base import Verdict, Verifier


class BlockConfidence(Verifier):
    """The draft is the draws of all the block's rows but the last. The last token kept is the closing one."""

    top_count = 1

    def verify(self, draft: Draft, rows: Sequence[Row], request: Request) -> Verdict:
        settings, sure = request.settings, 0
        while sure < len(rows) and confidence(rows[sure], settings) > settings.confidence_threshold:
            sure += 1
        last = max(sure, 1) - 1
        return Verdict(range(last), rows[last].drawn)


def confidence(row: Row, settings: GenerationSettings) -> float:
    """A greedy request's final distribution is all on one token, so it is judged by the model's own."""
    if settings.confidence_measure == "prob_conf":
        return math.exp(row.raw_logprob(row.drawn)) if settings.greedy else row.probability(row.drawn)
    whole = np.exp(row.raw_logprobs()) if settings.greedy else row.probabilities()
    possible = whole[whole > 0]
    return float(1 + np.sum(possible * np.log(possible)) / math.log(len(whole)))
