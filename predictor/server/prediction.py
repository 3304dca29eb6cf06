"""Counts the draft tokens that a request's prediction proposed."""

from collections.abc import Sequence
from itertools import chain, pairwise

from predictor.drafters.base import Step
from predictor.state.draft import ROOT


class Prediction:
    """A draft names one source for a node, though several may agree on it. So the tokens decide."""

    def __init__(self, spellings: Sequence[Sequence[int]]) -> None:
        self._tokens = set(chain.from_iterable(spellings))
        self._pairs = set(chain.from_iterable(map(pairwise, spellings)))

    def count(self, step: Step, last_token: int) -> tuple[int, int]:
        """Its accepted and rejected nodes in a draft that followed `last_token`."""
        draft, proposed = step.draft, set()
        for node, (token, parent) in enumerate(zip(draft.tokens, draft.parents, strict=True)):
            before = last_token if parent == ROOT else draft.tokens[parent]
            is_copied = draft.sources and draft.sources[node] == "reference" and token in self._tokens
            if is_copied or (before, token) in self._pairs:
                proposed.add(node)
        accepted = len(proposed.intersection(step.path))
        return accepted, len(proposed) - accepted
