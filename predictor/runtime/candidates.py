"""llama.cpp's rarer filters, in its order. They run on the host, on what the sampling op leaves of a row."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from predictor.arguments import GenerationSettings

HEAD = (
    100  # tokens that are tried first, at a fraction of a whole row's cost. Mirostat 1 fits a curve to them
)
WIDEST_MU = 1000.0  # bits: beyond it, no probability is a float


class Candidates(NamedTuple):
    tokens: NDArray[np.int64]
    chances: NDArray[np.float64]  # above 0

    def where(self, index: Any) -> "Candidates":
        """With their chances as they were."""
        return Candidates(self.tokens[index], self.chances[index])

    def normalised(self) -> "Candidates":
        return Candidates(self.tokens, self.chances / self.chances.sum())

    def best(self, count: int) -> "Candidates":
        """In order. A tie goes to the lowest id."""
        least = np.partition(self.chances, -count)[-count] if count < len(self.tokens) else 0
        own = self.where(self.chances >= least)
        return own.where(np.lexsort((own.tokens, -own.chances))[:count])

    def entropy(self) -> float:
        return max(-float((self.chances * np.log(self.chances)).sum()), 0.0)


class OpFilters(NamedTuple):
    """Those that the op applies, in llama.cpp's order."""

    temperature: float = 1
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0


# The likeliest that many of what those filters leave, in order; or for None, all of it in any order.
Fetch = Callable[[OpFilters, int | None], Candidates]


def needs_host(own: GenerationSettings) -> bool:
    is_on = (
        own.mirostat
        or own.top_n_sigma > 0
        or own.typical_p < 1
        or own.dynatemp_range
        or (own.min_keep > 1 and (own.top_p < 1 or own.min_p))
    )
    return bool(is_on or (own.xtc_probability and own.xtc_threshold <= 0.5)) and not own.greedy


def first_fetch(own: GenerationSettings) -> tuple[OpFilters, int]:
    """What most rows need, which the step's own call of the op can bring along."""
    if own.mirostat:
        return OpFilters(own.temperature), HEAD
    filters = (
        OpFilters(top_k=own.top_k) if own.typical_p < 1 else OpFilters(1, own.top_k, own.top_p, own.min_p)
    )
    return filters, 1 if own.top_n_sigma > 0 else min(own.top_k or HEAD, HEAD)


def filtered(fetch: Fetch, own: GenerationSettings, coin: Callable[[], float]) -> Candidates:
    """The final distribution, in any order. `coin` is the position's uniform number."""
    if own.top_n_sigma > 0 or own.typical_p < 1:
        if own.top_n_sigma > 0:
            left = _within_sigmas(fetch(OpFilters(), None), own.top_n_sigma)
            left = left.best(own.top_k) if own.top_k else left
        else:
            left = _all(fetch, first_fetch(own)[0])
        left = _typical(left.normalised(), own) if own.typical_p < 1 else left
        left = _top_and_min_p(left.normalised(), own)
    else:
        left = _all(fetch, first_fetch(own)[0])
        if len(left.tokens) < own.min_keep:
            left = _all(fetch, OpFilters(top_k=min(own.min_keep, own.top_k or own.min_keep)))
    left = left.normalised()
    likely = left.where(left.chances >= own.xtc_threshold) if own.xtc_probability else left.where(slice(0))
    if (
        0 < len(likely.tokens) - 1 <= len(left.tokens) - own.min_keep
        and own.xtc_threshold <= 0.5
        and coin() < own.xtc_probability
    ):
        spared = likely.best(len(likely.tokens)).tokens[-1]
        left = left.where((left.chances < own.xtc_threshold) | (left.tokens == spared)).normalised()
    return _tempered(left, own)


def by_mirostat(fetch: Fetch, own: GenerationSettings, mu: float, vocabulary: int) -> Candidates:
    plain, _ = first_fetch(own)
    left = fetch(plain, HEAD)
    if own.mirostat == 1:
        count = _zipf_count(left.chances, mu, vocabulary)
        left = fetch(plain, count if count <= 8 * HEAD else None) if count > HEAD else left
    else:
        left = fetch(plain, None) if len(left.tokens) == HEAD and left.chances[-1] >= 2**-mu else left
        count = max(int((left.chances >= 2**-mu).sum()), 1)
    return left.best(count).normalised()


def next_mu(mu: float, chance: float, own: GenerationSettings) -> float:
    """After a token of that final chance. One that only a lossy verifier emits counts as barely kept."""
    surprise = -math.log2(chance) if chance else mu
    return max(-WIDEST_MU, min(mu - own.mirostat_eta * (surprise - own.mirostat_tau), WIDEST_MU))


def _all(fetch: Fetch, filters: OpFilters) -> Candidates:
    if 0 < filters.top_k <= 8 * HEAD:
        return fetch(filters, filters.top_k)
    if filters != OpFilters() and len((head := fetch(filters, HEAD)).tokens) < HEAD:
        return head
    return fetch(filters, None)


def _within_sigmas(left: Candidates, count: float) -> Candidates:
    logits = np.log(left.chances)
    return left.where(logits >= logits.max() - count * logits.std())


def _typical(left: Candidates, own: GenerationSettings) -> Candidates:
    surprises = -np.log(left.chances)
    distances = np.abs(surprises - (left.chances * surprises).sum())
    count = max(HEAD, own.min_keep)
    while True:  # a few of a whole row are nearly always enough, and sorting it is slow
        is_all = count >= len(distances)
        nearest = np.flatnonzero(distances <= (np.inf if is_all else np.partition(distances, count)[count]))
        nearest = nearest[np.lexsort((left.tokens[nearest], distances[nearest]))]
        kept = int((np.cumsum(left.chances[nearest]) <= own.typical_p).sum()) + 1
        if is_all or kept <= len(nearest):
            return left.where(nearest[: max(kept, own.min_keep)])
        count *= 8


def _top_and_min_p(left: Candidates, own: GenerationSettings) -> Candidates:
    kept = int((left.chances >= own.min_p * left.chances.max()).sum())
    if own.top_p < 1:
        kept = min(kept, int((np.cumsum(np.sort(left.chances)[::-1]) < own.top_p).sum()) + 1)
    return left.best(max(kept, own.min_keep)) if kept < len(left.tokens) else left


def _tempered(left: Candidates, own: GenerationSettings) -> Candidates:
    temperature = own.temperature
    if own.dynatemp_range and len(left.tokens) > 1:
        least, share = max(temperature - own.dynatemp_range, 0), left.entropy() / math.log(len(left.tokens))
        temperature = least + (temperature + own.dynatemp_range - least) * share**own.dynatemp_exponent
    depths = np.log(left.chances / left.chances.max()) / max(temperature, 1e-30)
    left = Candidates(left.tokens, depths).where(depths > -60)  # as in the op
    return Candidates(left.tokens, np.exp(left.chances)).normalised()


def _zipf_count(chances: NDArray[np.float64], mu: float, vocabulary: int) -> int:
    ranks = np.log1p(1 / np.arange(1, len(chances)))
    with np.errstate(all="ignore"):  # a flat row, or one of a single token, has no exponent
        exponent = (ranks * np.log(chances[:-1] / chances[1:])).sum() / (ranks * ranks).sum()
        count = ((exponent - 1) * 2**mu / (1 - np.float64(vocabulary) ** (1 - exponent))) ** (1 / exponent)
    return int(np.clip(np.nan_to_num(count, nan=1), 1, vocabulary))
