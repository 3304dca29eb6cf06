"""From a head's logits to its guesses: the top tokens, or a draw with the request's own settings."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from predictor.drafters.head.passes import TOP_COUNT, Logits, Place
from predictor.drafters.head.published import PublishedHead
from predictor.drafters.model.runner import PROPOSAL_STREAM
from predictor.ops.operands import Tensor
from predictor.ops.program import ADD, Call, Elementwise, Input, Permute, Program, Take, Top, Value
from predictor.runtime.row import PROBABILITY, RAW_LOGPROB, TOKEN, Row
from predictor.runtime.sampler import Sampler
from predictor.state.draft import Draft

ABSENT = -1e4  # the logit of a token that the head's output layer lacks


class Guess(NamedTuple):
    """What a head says at one place."""

    choices: list[tuple[int, float]]  # tokens with their chances, its first choice first
    margin: float = math.inf
    entries: Any = None  # as a row of `Ops.sample`, for a merged tree
    top_count: int = 0
    drawn_from: Row | None = None


def guess_of(entries: NDArray[Any], confidence: float | None = None, row: Row | None = None) -> Guess:
    """The first choice is the draw. Its chance is the top token's, so it says nothing of which was drawn."""
    top_count = TOP_COUNT if row else len(entries) - 1
    first, *listed = entries[: 1 + top_count].tolist()
    tops = [entry for entry in listed if entry[TOKEN] >= 0]
    if first[TOKEN] < 0 or not tops or not tops[0][RAW_LOGPROB] <= 1e-3:  # or they are not numbers
        return Guess([])

    def chance(entry: list[float]) -> float:
        return entry[PROBABILITY] if row else math.exp(entry[RAW_LOGPROB])

    sureness = chance(tops[0]) if confidence is None or math.isnan(confidence) else confidence
    scale = (
        (1 - sureness) / (1 - chance(first)) if chance(first) < 1 else 1.0
    )  # the others share what is left
    others = [
        (int(entry[TOKEN]), min(chance(entry) * scale, sureness))
        for entry in tops
        if entry[TOKEN] != first[TOKEN] and chance(entry) > 0
    ]
    margin = abs(tops[0][RAW_LOGPROB] - tops[1][RAW_LOGPROB]) if tops[1:] else math.inf
    return Guess([(int(first[TOKEN]), sureness), *others], margin, entries, top_count, row)


class Chooser:
    def __init__(self, head: PublishedHead, sampler: Sampler, vocabulary: int, draws_at_random: bool) -> None:
        """With `draws_at_random`, draws have noise of their own. Otherwise it is the target's."""
        self._ops, self._sampler = head.ops, sampler
        self._stream = PROPOSAL_STREAM if draws_at_random else 0
        width, tensor = head.outputs, head.ops.tensor
        tokens = np.arange(width) if head.tokens is None else head.tokens
        self.top_count = min(TOP_COUNT, width)
        logits, taken = Input(width, 0), Take(width, Value(0, width), 0)
        names = None if head.tokens is None else tensor(tokens.astype(np.float32))
        self._top = Program.of(logits, Top(2 * self.top_count, Value(0, width), names))
        self._widen = Program.of(logits, taken)
        if head.tokens is not None or width < vocabulary:
            columns, bias = np.zeros(vocabulary, np.float32), np.full(vocabulary, ABSENT, np.float32)
            columns[tokens], bias[tokens] = np.arange(width), 0
            spread = Permute(vocabulary, Value(1, width), tensor(columns))
            self._widen = Program.of(
                logits, taken, spread, Elementwise(vocabulary, ADD, Value(2, vocabulary), vector=tensor(bias))
            )

    def top(self, logits: Logits) -> Tensor:
        """[places, 2 * top_count], left on the device: the tokens, and then their log-probabilities."""
        return self._ops.run(self._top, Call(inputs=[logits.values]))[0]

    def best(self, top: Tensor, confidences: Tensor | None) -> list[Guess]:
        tokens, logprobs = np.split(top.numpy(), 2, axis=1)
        entries = np.zeros((len(tokens), 1 + self.top_count, 3))
        entries[:, 1:, TOKEN], entries[:, 1:, RAW_LOGPROB], entries[:, 1, PROBABILITY] = tokens, logprobs, 1
        entries[:, 0] = entries[:, 1]
        return [*map(guess_of, entries, _listed(confidences, len(entries)))]

    def draw(self, logits: Logits, rows: Sequence[int], places: Sequence[Place]) -> list[Guess]:
        """For these rows of the logits, which are at these places."""
        wide = self._ops.run(self._widen, Call([rows], [logits.values]))[0]
        drafts, count = [(request, Draft(path)) for request, path in places], len(places)
        drawn = self._sampler.rows(wide, drafts, [TOP_COUNT] * count, counts=[1] * count, stream=self._stream)
        confidences = _listed(logits.confidences, max(rows) + 1)
        return [
            guess_of(own.entries[0], confidences[row], own[0]) for own, row in zip(drawn, rows, strict=True)
        ]


def _listed(confidences: Tensor | None, count: int) -> Sequence[float | None]:
    return [None] * count if confidences is None else confidences.numpy().ravel().tolist()
