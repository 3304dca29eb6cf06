"""Rows whose distribution comes from the host's filters. Only those that are looked at pay for them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from predictor.ops.noise import noise_key, uniforms
from predictor.runtime.candidates import DEEPEST, Candidates, OpFilters, by_mirostat, filtered, next_mu
from predictor.runtime.row import PROBABILITY, RAW_LOGPROB, TOKEN, Query
from predictor.state.draft import Draft
from predictor.state.request import Request

XTC_STREAM = 1  # keyed by position like the draw, so that no draft changes it


class HostFilters:
    """For one request's step. It rewrites the op's summaries, so a verifier sees an ordinary row."""

    def __init__(
        self,
        request: Request,
        draft: Draft,
        positions: Sequence[int],
        look_up: Callable[[int, Query], NDArray[Any]],
        unadjusted_logits: Callable[[int], NDArray[np.float32] | None],
        vocabulary: int,
        first_filters: OpFilters,
        heads: NDArray[Any],
    ) -> None:
        """`heads` are each row's top entries under the filters of `first_fetch`. `unadjusted_logits` gives a
        row's logits, unless a penalty, a bias or a ban changes them.
        """
        self._heads, self._first_filters = heads, first_filters
        self._unadjusted_logits = unadjusted_logits
        self._request, self._draft, self._positions = request, draft, positions
        self._look_up, self._vocabulary = look_up, vocabulary
        self._mus = {0: mu_of(request)}  # Mirostat's, by row
        # By row: what is left, and the raw logprob of any token among the latest that were fetched.
        self._left: dict[int, Candidates] = {}
        self._raw_logprob: dict[int, Callable[[int], float]] = {}

    def look_up(self, row: int, query: Query) -> NDArray[Any]:
        entries = self._look_up(row, query)
        return entries if query.filters else self.rewritten(row, entries, query)

    def rewritten(self, row: int, entries: NDArray[Any], query: Query) -> NDArray[Any]:
        """The top tokens are those that are left, and then the op's others."""
        left, entries = self._candidates(row), entries.copy()
        count = min(query.top_count, self._vocabulary)
        key = query.key or noise_key(self._request.seed, self._positions[row])
        top = left.best(count).tokens.tolist()
        removed = [entry for entry in entries[1 : 1 + count].tolist() if entry[TOKEN] not in top]
        listed = [[token, 0, self._raw_logprob[row](token)] for token in (left.drawn(key), *top)]
        entries[: 1 + count] = [*listed, *removed[: count - len(top)]]
        entries[:, PROBABILITY] = left.chances_of(entries[:, TOKEN], self._vocabulary)
        if query.wants_entropy:
            entries[-1, PROBABILITY] = left.entropy()
        return entries

    def _candidates(self, row: int) -> Candidates:
        if row not in self._left:
            own, fetch, first = self._request.settings, partial(self._fetch, row), self._first_filters
            if own.mirostat:
                self._left[row] = by_mirostat(fetch, first, own, self._mu(row), self._vocabulary)
            else:
                self._left[row] = filtered(fetch, first, own, partial(self._coin, row))
        return self._left[row]

    def _coin(self, row: int) -> float:
        return float(uniforms(noise_key(self._request.seed, self._positions[row], XTC_STREAM), 0)[0])

    def _mu(self, row: int) -> float:
        """It follows the row's own ancestors, so trees need nothing more."""
        draft = self._draft
        for node in () if row in self._mus else draft.paths[row - 1]:
            if node + 1 not in self._mus:
                left = self._candidates(before := draft.parents[node] + 1)
                chance = float(left.chances[left.tokens == draft.tokens[node]].sum())
                self._mus[node + 1] = next_mu(self._mus[before], chance, self._request.settings)
        return self._mus[row]

    def _fetch(self, row: int, filters: OpFilters, count: int | None) -> Candidates:
        if count is None:
            return self._fetch_all(row, filters)
        if filters == self._first_filters and count <= self._heads.shape[1]:
            entries = self._heads[row, :count]
        else:
            top = self._look_up(row, Query(top_count=count, filters=filters))
            entries = top[1 : 1 + min(count, self._vocabulary)]
        tokens = entries[:, TOKEN].astype(np.int64)
        self._raw_logprob[row] = lambda token: entries.item((tokens == token).argmax(), RAW_LOGPROB)
        return _possible(tokens, entries[:, PROBABILITY])

    def _fetch_all(self, row: int, filters: OpFilters) -> Candidates:
        """The op's whole row is six times the size of the logits, so a plain softmax is worked out here."""
        tokens = np.arange(self._vocabulary)
        if filters != OpFilters(filters.temperature) or (logits := self._unadjusted_logits(row)) is None:
            entries = self._look_up(row, Query(None, filters=filters))[3:]
            self._raw_logprob[row] = lambda token: entries.item(token, RAW_LOGPROB)
            return _possible(tokens, np.ascontiguousarray(entries[:, PROBABILITY]))
        best, _, logprob = self._heads[row, 0].tolist()
        largest = logits.item(int(best))
        self._raw_logprob[row] = lambda token: logits.item(token) - (largest - logprob)
        depths = logits - largest
        if filters.temperature != 1:
            depths *= min(1 / filters.temperature, 1e30)
        if depths.min() < -DEEPEST:
            tokens = np.flatnonzero(depths >= -DEEPEST)
            depths = depths[tokens]
        chances = np.exp(depths, out=depths).astype(np.float64)
        chances *= 1 / chances.sum()
        return Candidates(tokens, chances)


def _possible(tokens: NDArray[np.int64], chances: NDArray[np.float64]) -> Candidates:
    every = Candidates(tokens, chances)
    return every if chances.all() else every.where(np.flatnonzero(chances))


def mu_of(request: Request) -> float:
    """Mirostat's, after the committed text."""
    return 2 * request.settings.mirostat_tau if request.mirostat_mu is None else request.mirostat_mu


def advance_mirostat(request: Request, chance: float) -> None:
    request.mirostat_mu = next_mu(mu_of(request), chance, request.settings)
