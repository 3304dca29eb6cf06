"""The logprobs of a prompt's own tokens, from the passes that read it."""

from collections.abc import Sequence

from predictor.arguments import GenerationSettings
from predictor.runtime.row import Rows, raw_top
from predictor.state.draft import Draft
from predictor.state.request import Request

MOST_ROWS = 256  # of a prefill chunk while a prompt is scored, since each row then has logits

# The sampler takes the scored tokens for a draft of this request, whose settings change no logit.
_BLANK = Request([], 0, GenerationSettings(temperature=0, min_length=0), seed=0)


class PromptScores:
    def __init__(self, prompt: Sequence[int], first: int, top_count: int) -> None:
        """Tokens from index `first` on are scored. It is at least 1: nothing predicts a text's first."""
        self._prompt, self._first, self.top_count = prompt, first, top_count
        self.logprobs: list[float] = []
        self.top_logprobs: list[list[tuple[int, float]]] = []

    @property
    def next_row(self) -> int | None:
        """The position whose logits it needs next, so the cache may stand in for no more than that."""
        scored = self._first + len(self.logprobs)
        return scored - 1 if scored < len(self._prompt) else None

    def rows_within(self, end: int) -> range:
        """The positions that it needs of a chunk that ends there."""
        return range(0) if self.next_row is None else range(self.next_row, min(end, len(self._prompt) - 1))

    def question(self, positions: range) -> tuple[Request, Draft]:
        return _BLANK, Draft(self._prompt[positions.start + 1 : positions.stop])

    def add(self, positions: range, rows: Rows) -> None:
        for position, row in zip(positions, rows, strict=True):
            self.logprobs.append(row.raw_logprob(self._prompt[position + 1]))
            self.top_logprobs.append(raw_top(row, self.top_count))
