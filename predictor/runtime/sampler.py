"""Turns logits into rows: one batched op for every request's settings."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from predictor.errors import PredictorError
from predictor.ops.interface import Ops, RowSettings, Tensor
from predictor.ops.noise import noise_key
from predictor.runtime.row import TOKEN, Rows
from predictor.state.draft import Draft
from predictor.state.request import Request

Line = tuple[float, ...]  # the fields of a RowSettings; a plain tuple is several times quicker to make


class Sampler:
    def __init__(
        self, ops: Ops, vocabulary: int, end_tokens: Collection[int], usable: int | None = None
    ) -> None:
        """Tokens from `usable` on are never drawn."""
        self._ops = ops
        self._vocabulary = vocabulary
        unusable = range(vocabulary if usable is None else usable, vocabulary)
        self._always_banned = len(unusable)
        self._bans = [*unusable, *sorted(token for token in end_tokens if 0 <= token < vocabulary)]

    def rows(
        self,
        logits: Tensor,
        drafts: Sequence[tuple[Request, Draft]],
        top_count: int,
        *,
        counts: Sequence[int] | None = None,
        stream: int = 0,
    ) -> list[Rows]:
        """For each request, the row after its committed text and then the row after each draft node.

        With `counts`, the logits hold only that many of each request's last rows. `stream` picks the noise.
        """
        top_count = min(top_count, self._vocabulary)
        pool = [*self._bans, 0]  # an op takes no empty tensor
        lines: list[Line] = []
        positions = []
        for index, (request, draft) in enumerate(drafts):
            skipped = len(draft) + 1 - counts[index] if counts else 0
            positions.append(self._add_lines(request, draft, skipped, stream, lines, pool))
        tokens = np.array(pool, np.int32)
        summary = self._summarise(logits, lines, tokens, top_count)
        if summary[:, 0, TOKEN].min() < 0:
            raise PredictorError(
                "the model's logits are not numbers; its weights are damaged, so download it again"
            )
        rows, first = [], 0
        for (request, _), own in zip(drafts, positions, strict=True):
            describe_all = partial(self._describe_all, logits, lines, tokens, first)
            rows.append(Rows(summary[first : first + len(own)], top_count, request.seed, own, describe_all))
            first += len(own)
        return rows

    def _add_lines(
        self, request: Request, draft: Draft, skipped: int, stream: int, lines: list[Line], pool: list[int]
    ) -> list[int]:
        """Adds each row's settings, and the tokens that they refer to. Returns the rows' output positions."""

        def span(tokens: Sequence[int]) -> tuple[int, int]:
            pool.extend(tokens)
            return len(pool) - len(tokens), len(tokens)

        own = request.settings
        is_greedy = own.greedy
        penalties = (own.repetition_penalty, own.presence_penalty, own.frequency_penalty)
        shared = (0 if is_greedy else own.temperature, own.top_k, own.top_p, own.min_p, *penalties)
        has_penalty = penalties != (1, 0, 0)
        history = (0, 0, 0, 0)
        if has_penalty:
            start, _ = span(request.tokens)
            history = (start, request.prompt_length, start + request.prompt_length, request.output_length)
        positions = [request.output_length]
        children: list[list[int]] = [[]]
        for parent, token in zip(draft.parents, draft.tokens, strict=True):
            children[parent + 1].append(token)
            children.append([])
            positions.append(positions[parent + 1] + 1)
        keys = {
            p: (0, 0) if is_greedy else noise_key(request.seed, p, stream) for p in set(positions[skipped:])
        }

        for row in range(skipped, len(positions)):
            ancestors = (
                span([draft.tokens[n] for n in draft.paths[row - 1]]) if has_penalty and row else (0, 0)
            )
            banned = len(self._bans) if positions[row] < own.min_length else self._always_banned
            lines.append(
                (*shared, *keys[positions[row]], *history, *ancestors, 0, banned, *span(children[row]))
            )
        return positions[skipped:]

    def _summarise(
        self, logits: Tensor, lines: Sequence[Line], tokens: NDArray[np.int32], top_count: int
    ) -> NDArray[Any]:
        ops, asked_width = self._ops, int(max(line[-1] for line in lines))
        table = ops.tensor(np.array(lines, np.float64))
        summary: NDArray[Any] = ops.sample(logits, table, ops.tensor(tokens), top_count, asked_width).numpy()
        return summary

    def _describe_all(
        self, logits: Tensor, lines: Sequence[Any], pool: NDArray[np.int32], first: int, row: int
    ) -> NDArray[Any]:
        """One row's entry for every token."""
        tokens = np.concatenate([pool, np.arange(self._vocabulary, dtype=np.int32)])
        line = RowSettings(*lines[first + row])._replace(asked_start=len(pool), asked_count=self._vocabulary)
        summary = self._summarise(self._ops.take_rows(logits, [first + row]), [line], tokens, 1)
        return summary[0, -self._vocabulary :]
