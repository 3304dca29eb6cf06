"""Rows whose distribution comes from the host's filters. Only those that are looked at pay for them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from predictor.ops.noise import noise_key, race_times, uniforms
from predictor.runtime.candidates import (
    HEAD,
    Candidates,
    OpFilters,
    by_mirostat,
    filtered,
    first_fetch,
    next_mu,
)
from predictor.runtime.row import PROBABILITY, TOKEN, Query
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
        vocabulary: int,
        heads: NDArray[Any],
    ) -> None:
        """`heads` are each row's top entries under the filters of `first_fetch`."""
        self._heads, self._first_filters = heads, first_fetch(request.settings)[0]
        self._request, self._draft, self._positions = request, draft, positions
        self._look_up, self._vocabulary = look_up, vocabulary
        self._mus = {0: mu_of(request)}  # Mirostat's, by row
        # By row: what is left, and the latest entries that it was found among.
        self._left: dict[int, Candidates] = {}
        self._fetched: dict[int, NDArray[Any]] = {}

    def look_up(self, row: int, query: Query) -> NDArray[Any]:
        entries = self._look_up(row, query)
        return entries if query.filters else self.rewritten(row, entries, query)

    def rewritten(self, row: int, entries: NDArray[Any], query: Query) -> NDArray[Any]:
        """The top tokens are those that are left, and then the op's others."""
        left, entries = self._candidates(row), entries.copy()
        count = min(query.top_count, self._vocabulary)
        key = query.key or noise_key(self._request.seed, self._positions[row])
        drawn = left.tokens[np.argmax(left.chances / race_times(key, left.tokens))]
        top = left.best(count).tokens.tolist()
        removed = [entry for entry in entries[1 : 1 + count].tolist() if entry[TOKEN] not in top]
        fetched = self._fetched[row]
        for place, token in enumerate([drawn, *top]):
            at = token if len(fetched) == self._vocabulary and fetched[token, TOKEN] == token else None
            entries[place] = fetched[np.argmax(fetched[:, TOKEN] == token) if at is None else at]
        if len(top) < count:
            entries[1 + len(top) : 1 + count] = removed[: count - len(top)]
        if len(left.tokens) + len(entries) > 4 * HEAD:
            dense = np.zeros(self._vocabulary + 1)  # whose last is for the token -1
            dense[left.tokens] = left.chances
            entries[:, PROBABILITY] = dense[entries[:, TOKEN].astype(np.intp)]
        else:
            entries[:, PROBABILITY] = (entries[:, TOKEN, None] == left.tokens).dot(left.chances)
        if query.wants_entropy:
            entries[-1, PROBABILITY] = left.entropy()
        return entries

    def _candidates(self, row: int) -> Candidates:
        if row not in self._left:
            own, fetch = self._request.settings, partial(self._fetch, row)
            if own.mirostat:
                self._left[row] = by_mirostat(fetch, own, self._mu(row), self._vocabulary)
            else:
                key = noise_key(self._request.seed, self._positions[row], XTC_STREAM)
                self._left[row] = filtered(fetch, own, lambda: float(uniforms(key, 0)[0]))
        return self._left[row]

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
            entries = self._look_up(row, Query(None, filters=filters))[3:]
        elif filters == self._first_filters and count <= self._heads.shape[1]:
            entries = self._heads[row, :count]
        else:
            entries = self._look_up(row, Query(top_count=count, filters=filters))[
                1 : 1 + min(count, self._vocabulary)
            ]
        self._fetched[row] = entries
        chances = np.ascontiguousarray(entries[:, PROBABILITY])
        possible = np.flatnonzero(chances)
        return Candidates(
            possible if count is None else entries[possible, TOKEN].astype(np.int64), chances[possible]
        )


def mu_of(request: Request) -> float:
    """Mirostat's, after the committed text."""
    return 2 * request.settings.mirostat_tau if request.mirostat_mu is None else request.mirostat_mu


def advance_mirostat(request: Request, chance: float) -> None:
    request.mirostat_mu = next_mu(mu_of(request), chance, request.settings)
