"""Turns logits into rows: one batched op for every request's settings."""

import math
import struct
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from predictor.ops.interface import Ops
from predictor.ops.noise import noise_key
from predictor.ops.operands import Sampling, Tensor, blank_masks
from predictor.ops.row_settings import RowSettings
from predictor.runtime.candidates import OpFilters, first_fetch, needs_host
from predictor.runtime.dry import Dry
from predictor.runtime.hidden_states import HiddenStates
from predictor.runtime.host_rows import HostFilters
from predictor.runtime.row import Query, Rows, step_key
from predictor.state.draft import Draft
from predictor.state.request import Request

Line = tuple[float, ...]  # the fields of a RowSettings; a plain tuple is several times quicker to make
ASKED_COUNT = RowSettings._fields.index("asked_count")
_LINE = struct.Struct(f"{len(RowSettings._fields)}d")  # a third of the time that numpy takes over tuples


class _Table(NamedTuple):
    """The sampling op's operands, as they are gathered."""

    lines: list[Line]
    tokens: list[int]
    biases: list[float]
    masks: list[NDArray[np.int32]]

    def span(self, tokens: Sequence[int]) -> tuple[int, int]:
        self.tokens.extend(tokens)
        return len(self.tokens) - len(tokens), len(tokens)

    def biased(self, *biases: Mapping[int, float]) -> tuple[int, int, int]:
        """The span of their tokens, and where their values begin."""
        first = len(self.biases)
        for own in biases:
            self.biases.extend(own.values())
        return *self.span([token for own in biases for token in own]), first


class Sampler:
    def __init__(
        self,
        ops: Ops,
        vocabulary: int,
        end_tokens: Collection[int],
        usable: int | None = None,
        spell: Callable[[int], bytes] | None = None,
    ) -> None:
        """Tokens from `usable` on are never drawn. The rarer samplers need `spell`, for a token's text."""
        self._spell = spell
        self._ops = ops
        self._vocabulary = vocabulary
        self._no_biases = ops.tensor(np.zeros(1))
        self._no_masks = ops.tensor(blank_masks(vocabulary))
        self._lacks_tokens = usable is not None and usable > vocabulary
        unusable = range(vocabulary if usable is None else usable, vocabulary)
        self._always_banned = len(unusable)
        self._bans = [*unusable, *sorted(token for token in end_tokens if 0 <= token < vocabulary)]

    def rows(
        self,
        logits: Tensor,
        drafts: Sequence[tuple[Request, Draft]],
        top_counts: Sequence[int],
        *,
        counts: Sequence[int] | None = None,
        stream: int = 0,
        hidden: HiddenStates | None = None,
    ) -> list[Rows]:
        """For each request, the row after its committed text and then the row after each draft node.

        With `counts`, the logits hold only that many of each request's last rows. A `stream` above 0 picks
        a drafter's noise in place of plain decoding's; a draft that has all its rows is then emitted text.
        `hidden` has a row for each row of the logits, and is handed on.
        """
        firsts = [
            first_fetch(request.settings) if self._spell and needs_host(request.settings) else None
            for request, _ in drafts
        ]
        most = min(max(*top_counts, *(first[1] for first in firsts if first), 1), self._vocabulary)
        table = _Table([], [*self._bans, 0], [0.0], [])  # an op takes no empty tensor
        positions = []
        for index, (request, draft) in enumerate(drafts):
            skipped = len(draft) + 1 - counts[index] if counts else 0
            positions.append(self._add_lines(request, draft, skipped, stream, table))
            if head := firsts[index]:
                count = len(positions[-1])
                table.lines[-count:] = [_with_filters(line, head[0]) for line in table.lines[-count:]]
        summary = self._summarise(logits, table, most)
        rows, first = [], 0
        for (request, draft), own, top_count, head in zip(drafts, positions, top_counts, firsts, strict=True):
            entries = summary[first : first + len(own)]
            tops = entries[:, 1 : 1 + most]
            if top_count < most:  # what a plug-in sees must not depend on the batch
                raw = entries[:, 1 + most : 1 + most + top_count]
                entries = np.concatenate([entries[:, : 1 + top_count], raw, entries[:, 1 + 2 * most :]], 1)
            look_up: Any = partial(self._look_up, logits, table, first)
            unadjusted_from, host = self._unadjusted_from(request), None
            if head:
                plain = partial(self._logits_from, unadjusted_from, own, logits, table, first)
                host = HostFilters(request, draft, own, look_up, plain, self._vocabulary, head[0], tops)
            states = hidden and hidden.part(first, len(own))
            rows.append(
                Rows(
                    entries,
                    min(top_count, most),
                    request.seed,
                    own,
                    host.look_up if host else look_up,
                    states,
                    unadjusted_from,
                    host.rewritten if host else None,
                )
            )
            first += len(own)
        return rows

    def _unadjusted_from(self, request: Request) -> float:
        """The first output position from which nothing changes a logit."""
        own = request.settings
        is_penalised = (own.repetition_penalty, own.presence_penalty, own.frequency_penalty) != (1, 0, 0)
        is_adjusted = (
            is_penalised or own.dry_multiplier or own.logit_bias or self._always_banned or request.masking
        )
        return math.inf if is_adjusted else own.min_length

    def _add_lines(
        self, request: Request, draft: Draft, skipped: int, stream: int, table: _Table
    ) -> list[int]:
        """Adds each row's settings, and the tokens that they refer to. Returns the rows' output positions."""
        own, span = request.settings, table.span
        is_greedy = own.greedy
        temperatures = (
            (0, 0) if is_greedy else (1, own.temperature) if own.temperature_last else (own.temperature, 0)
        )
        penalties = (own.repetition_penalty, own.presence_penalty, own.frequency_penalty)
        dry = Dry(own, request.tokens, self._spell) if own.dry_multiplier and self._spell else None
        if own.mirostat and not is_greedy:
            penalties, dry = (1, 0, 0), None
        shared = (temperatures[0], own.top_k, own.top_p, own.min_p, *penalties)
        usual = (*table.biased(own.logit_bias), temperatures[1], 0)
        counted = None if penalties == (1, 0, 0) else _counted_spans(request, draft, table)
        positions = [request.output_length]
        children: list[list[int]] = [[]]
        for parent, token in zip(draft.parents, draft.tokens, strict=True):
            children[parent + 1].append(token)
            children.append([])
            positions.append(positions[parent + 1] + 1)
        keys = (
            dict.fromkeys(positions, (0, 0)) if is_greedy else _keys(request.seed, positions, skipped, stream)
        )

        masks = request.masking and request.masking.masks(request.output_length, draft, skipped)
        for row in range(skipped, len(positions)):
            mask = self._add_mask(masks[row - skipped], table) if masks else 0
            late = dry and dry.biases([draft.tokens[node] for node in draft.paths[row - 1]] if row else ())
            last = (*table.biased(own.logit_bias, late), temperatures[1], len(late)) if late else usual
            history = counted[row] if counted else (0, 0, 0, 0, 0, 0)
            banned = len(self._bans) if positions[row] < own.min_length else self._always_banned
            table.lines.append(
                (*shared, *keys[positions[row]], *history, 0, banned, *span(children[row]), *last, mask, 0)
            )
        return positions[skipped:]

    def _add_mask(self, mask: NDArray[np.int32] | None, table: _Table) -> int:
        """Its number, or 0. A draft model that lacks every allowed token guesses freely, and in vain."""
        if mask is None:
            return 0
        if self._lacks_tokens:
            bits = np.unpackbits(mask.view(np.uint8), count=self._vocabulary, bitorder="little")
            if not bits.any():
                return 0
        table.masks.append(mask)
        return len(table.masks)

    def _masks(self, table: _Table) -> Tensor:
        if not table.masks:
            return self._no_masks
        masks = blank_masks(self._vocabulary, len(table.masks))
        for row, mask in zip(masks, table.masks, strict=True):
            row[: len(mask)] = mask[: len(row)]  # a draft model's vocabulary may be of another size
        return self._ops.tensor(masks)

    def _summarise(self, logits: Tensor, table: _Table, top_count: int) -> NDArray[Any]:
        asked_width = int(max([line[ASKED_COUNT] + line[-1] for line in table.lines]))
        lines = np.frombuffer(b"".join(starmap(_LINE.pack, table.lines)), np.float64).reshape(
            len(table.lines), -1
        )
        settings, tokens = (
            self._ops.tensor(lines.copy()),
            self._ops.tensor(np.asarray(table.tokens, np.int32)),
        )
        biases = self._ops.tensor(np.array(table.biases, np.float64)) if table.biases[1:] else self._no_biases
        operands = Sampling(logits, settings, tokens, biases, self._masks(table), top_count, asked_width)
        summary: NDArray[Any] = self._ops.sample(operands).numpy()
        return summary

    def _look_up(self, logits: Tensor, table: _Table, first: int, row: int, query: Query) -> NDArray[Any]:
        """One row's summary again, with what the query asks for."""
        own: Any = table.lines[first + row]
        if query.tokens is None:
            asked = np.arange(self._vocabulary, dtype=np.int32)
        else:
            asked = np.array([token for token in query.tokens if 0 <= token < self._vocabulary], np.int32)
        line = RowSettings(*own)._replace(
            asked_start=len(table.tokens), asked_count=len(asked), wants_entropy=query.wants_entropy
        )
        if query.filters:
            line = _with_filters(line, query.filters)
        if query.key:
            line = line._replace(key_low=query.key[0], key_high=query.key[1])
        masks = table.masks[line.mask - 1 : line.mask] if line.mask else []
        line = line._replace(mask=len(masks))
        tokens: Any = np.concatenate([np.array(table.tokens, np.int32), asked])
        alone = self._alone(logits, table, first + row)
        top_count = min(query.top_count, self._vocabulary)
        entries: NDArray[Any] = self._summarise(
            alone, _Table([line], tokens, table.biases, masks), top_count
        )[0]
        return entries

    def _logits_from(
        self, least: float, positions: Sequence[int], logits: Tensor, table: _Table, first: int, row: int
    ) -> NDArray[np.float32] | None:
        """One row's, if its position is at least that."""
        return self._alone(logits, table, first + row).numpy()[0] if positions[row] >= least else None

    def _alone(self, logits: Tensor, table: _Table, row: int) -> Tensor:
        return self._ops.take_rows(logits, [row]) if len(table.lines) > 1 else logits


def _with_filters(line: Any, filters: OpFilters) -> RowSettings:
    """Only min-p makes the order matter."""
    return RowSettings(*line)._replace(**filters._asdict(), late_temperature=float(filters.min_p > 0))


def _keys(seed: int, positions: Sequence[int], skipped: int, stream: int) -> dict[int, tuple[int, int]]:
    """The noise of each position. That of a drafter is new in each step, since a verifier sees guesses beyond
    its cut. It is also apart from a verifier's own, whose streams are not negative.
    """
    if not stream:
        return {position: noise_key(seed, position) for position in set(positions[skipped:])}
    # A drafter that catches up meets its last step again from the second row on, and then opens the next.
    first = positions[0] if skipped else max(positions[0] - 1, 0)
    keys = {position: step_key(seed, first, position, -stream) for position in positions[skipped:]}
    if not skipped:
        keys[positions[-1]] = step_key(seed, positions[-1], positions[-1], -stream)
    return keys


def _counted_spans(request: Request, draft: Draft, table: _Table) -> list[tuple[int, ...]]:
    """For each row, the spans of the prompt, the output and the ancestors that its penalties count."""
    window = request.settings.penalty_window
    paths = [[], *([draft.tokens[node] for node in path] for path in draft.paths)]
    if window is None:
        start, _ = table.span(request.tokens)
        history = (start, request.prompt_length, start + request.prompt_length, request.output_length)
        return [(*history, *table.span(path)) for path in paths]
    start, length = table.span(request.tokens[max(len(request.tokens) - window, 0) :])
    spans: list[tuple[int, ...]] = []
    for path in paths:
        ancestors = path[max(len(path) - window, 0) :]
        count = min(length, window - len(ancestors))
        spans.append((0, 0, start + length - count, count, *table.span(ancestors)))
    return spans
