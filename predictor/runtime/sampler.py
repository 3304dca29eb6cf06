"""Turns logits into rows: one batched op for every request's settings."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from predictor.errors import PredictorError
from predictor.ops.interface import Ops, RowSettings, Tensor
from predictor.ops.noise import noise_key
from predictor.runtime.row import TOKEN, Row
from predictor.state.draft import Draft
from predictor.state.request import Request


class Sampler:
    def __init__(self, ops: Ops, vocabulary: int, end_tokens: Collection[int]) -> None:
        self._ops = ops
        self._vocabulary = vocabulary
        self._end_tokens = sorted(token for token in end_tokens if 0 <= token < vocabulary)

    def rows(
        self, logits: Tensor, drafts: Sequence[tuple[Request, Draft]], top_count: int
    ) -> list[list[Row]]:
        """For each request, the row after its committed text and then the row after each draft node."""
        top_count = min(top_count, self._vocabulary)
        pool = [*self._end_tokens, 0]  # an op takes no empty tensor
        lines = [self._settings(request, draft, pool) for request, draft in drafts]
        settings = [line for own in lines for line, _ in own]
        tokens = np.array(pool, np.int32)
        summary = self._summarise(logits, settings, tokens, top_count)
        if summary[:, 0, TOKEN].min() < 0:
            raise PredictorError(
                "the model's logits are not numbers; its weights are damaged, so download it again"
            )
        rows: list[list[Row]] = []
        index = 0
        for (request, _), own in zip(drafts, lines, strict=True):
            rows.append([])
            for line, position in own:
                describe_all = partial(self._describe_all, logits, index, line, tokens)
                rows[-1].append(Row(summary[index], top_count, request.seed, position, describe_all))
                index += 1
        return rows

    def _settings(self, request: Request, draft: Draft, pool: list[int]) -> list[tuple[RowSettings, int]]:
        """Each row's settings and output position. The tokens that they refer to are added to `pool`."""

        def span(tokens: Sequence[int]) -> tuple[int, int]:
            pool.extend(tokens)
            return len(pool) - len(tokens), len(tokens)

        own = request.settings
        filters = (0 if own.greedy else own.temperature, own.top_k, own.top_p, own.min_p)
        penalties = (own.repetition_penalty, own.presence_penalty, own.frequency_penalty)
        has_penalty = penalties != (1, 0, 0)
        history = (0, 0, 0, 0)
        if has_penalty:
            start, _ = span(request.tokens)
            history = (start, request.prompt_length, start + request.prompt_length, request.output_length)
        children: list[list[int]] = [[] for _ in range(len(draft) + 1)]
        for parent, token in zip(draft.parents, draft.tokens, strict=True):
            children[parent + 1].append(token)

        lines = []
        for path, asked in zip([(), *draft.paths], children, strict=True):
            position = request.output_length + len(path)
            key = (0, 0) if own.greedy else noise_key(request.seed, position)
            ancestors = span([draft.tokens[node] for node in path]) if has_penalty else (0, 0)
            banned = (0, len(self._end_tokens) if position < own.min_length else 0)
            lines.append(
                (
                    RowSettings(*filters, *penalties, *key, *history, *ancestors, *banned, *span(asked)),
                    position,
                )
            )
        return lines

    def _summarise(
        self, logits: Tensor, settings: Sequence[RowSettings], tokens: NDArray[np.int32], top_count: int
    ) -> NDArray[Any]:
        ops, asked_width = self._ops, max(line.asked_count for line in settings)
        table = ops.tensor(np.array(settings, np.float64))
        summary: NDArray[Any] = ops.sample(logits, table, ops.tensor(tokens), top_count, asked_width).numpy()
        return summary

    def _describe_all(
        self, logits: Tensor, index: int, line: RowSettings, pool: NDArray[np.int32]
    ) -> NDArray[Any]:
        """One row's entry for every token."""
        tokens = np.concatenate([pool, np.arange(self._vocabulary, dtype=np.int32)])
        line = line._replace(asked_start=len(pool), asked_count=self._vocabulary)
        summary = self._summarise(self._ops.take_rows(logits, [index]), [line], tokens, 1)
        return summary[0, -self._vocabulary :]
