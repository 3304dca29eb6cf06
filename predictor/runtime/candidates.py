"""llama.cpp's rarer filters, in its order. They run on the host, on what the sampling op leaves of a row."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from predictor.arguments import GenerationSettings
from predictor.ops.noise import race_times, uniforms

HEAD = 100  # tokens that are tried first, at a fraction of a row's cost. Mirostat 1 fits a curve to them
WIDEST_MU = 1000.0  # bits: beyond it, no probability is a float
DEEPEST = 60  # nats below the best, beyond which a token has no chance, as in the op
_LEAST_TIME = 2.0**-33  # that `race_times` gives
_RANK_STEPS = np.log1p(1 / np.arange(1, HEAD))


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
        own = self
        if count < len(self.tokens):
            least = self.chances.max() if count == 1 else np.partition(self.chances, -count)[-count]
            own = self.where(np.flatnonzero(self.chances >= least))
        return own.where(np.lexsort((own.tokens, -own.chances))[:count])

    def logs(self) -> NDArray[np.float32]:
        """In float32, as llama.cpp has them. Without AVX-512, numpy is several times slower in float64."""
        logs = self.chances.astype(np.float32)
        return np.log(logs, out=logs)

    def entropy(self) -> float:
        return max(-float((self.chances * np.log(self.chances)).sum()), 0.0)

    def drawn(self, key: tuple[int, int]) -> int:
        """The winner of the race. Most of a whole row would lose to its best token even in the least time."""
        own = self
        if len(self.tokens) > 8 * HEAD:
            best = self.chances.argmax()
            reached = self.chances[best] / race_times(key, self.tokens[best])[0]
            own = self.where(np.flatnonzero(self.chances >= reached * _LEAST_TIME))
            # A time is no less than its uniform number, which is quicker to work out.
            own = own.where(np.flatnonzero(own.chances >= 0.999 * reached * uniforms(key, own.tokens)))
        return int(own.tokens[(own.chances / race_times(key, own.tokens)).argmax()])

    def chances_of(self, tokens: NDArray[Any], vocabulary: int) -> NDArray[np.float64]:
        """0 for a token that is not among them, such as -1."""
        if len(tokens) <= 8:
            return np.array([self.chances[self.tokens == int(token)].sum() for token in tokens.tolist()])
        dense = np.zeros(vocabulary + 1)
        dense[self.tokens] = self.chances
        return dense[tokens.astype(np.intp)]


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
    needs_all = own.top_n_sigma > 0 or filters == OpFilters()
    return filters, 1 if needs_all else min(own.top_k or HEAD, HEAD)


def filtered(
    fetch: Fetch, first: OpFilters, own: GenerationSettings, coin: Callable[[], float]
) -> Candidates:
    """The final distribution, in any order. `first` is from `first_fetch`, and `coin` is the position's
    uniform number.
    """
    if own.top_n_sigma > 0:
        left = _within_sigmas(fetch(OpFilters(), None), own.top_n_sigma)
        left = left.best(own.top_k) if own.top_k else left
    else:
        left = _all(fetch, first)
    if own.top_n_sigma > 0 or own.typical_p < 1:
        left = _typical(left.normalised(), own) if own.typical_p < 1 else left
        left = _top_and_min_p(left.normalised(), own) if own.top_p < 1 or own.min_p else left
    elif len(left.tokens) < own.min_keep:
        left = _all(fetch, OpFilters(top_k=min(own.min_keep, own.top_k or own.min_keep)))
    if own.xtc_probability and own.xtc_threshold <= 0.5:
        left = _without_top_choices(left, own, coin)
    return _tempered(left, own)


def by_mirostat(
    fetch: Fetch, first: OpFilters, own: GenerationSettings, mu: float, vocabulary: int
) -> Candidates:
    left = fetch(first, HEAD)
    if own.mirostat == 1:
        count = _zipf_count(left.chances, mu, vocabulary)
        if count > 8 * HEAD:
            return fetch(first, None).best(count).normalised()
        left = fetch(first, count) if count > HEAD else left
    elif (count := max(int(np.count_nonzero(left.chances >= 2**-mu)), 1)) == HEAD:
        left = fetch(first, None)
        return left.where(np.flatnonzero(left.chances >= min(2**-mu, left.chances.max()))).normalised()
    return left.where(slice(count)).normalised()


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
    logits = left.logs().astype(np.float64)
    logits -= logits.mean()
    deviation = math.sqrt(np.einsum("i,i", logits, logits) / len(logits))  # np.dot would start threads
    return left.where(np.flatnonzero(logits >= logits.max() - count * deviation))


def _typical(left: Candidates, own: GenerationSettings) -> Candidates:
    distances = left.logs()
    distances -= np.float32(np.einsum("i,i", left.chances, distances))
    np.abs(distances, out=distances)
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


def _without_top_choices(left: Candidates, own: GenerationSettings, coin: Callable[[], float]) -> Candidates:
    """XTC."""
    likely = np.flatnonzero(left.chances >= own.xtc_threshold * left.chances.sum())
    if not (0 < len(likely) - 1 <= len(left.tokens) - own.min_keep and coin() < own.xtc_probability):
        return left
    is_kept = np.ones(len(left.tokens), bool)
    is_kept[likely] = left.tokens[likely] == left.where(likely).best(len(likely)).tokens[-1]
    return left.where(is_kept)


def _tempered(left: Candidates, own: GenerationSettings) -> Candidates:
    """`left` need not be normalised. A whole row is slow to copy, so the work is done in place."""
    temperature, depths = own.temperature, left.logs()
    if own.dynatemp_range and len(depths) > 1:
        total = left.chances.sum()
        entropy = max(math.log(total) - np.einsum("i,i", left.chances, depths) / total, 0.0)
        least, share = max(temperature - own.dynatemp_range, 0), entropy / math.log(len(depths))
        temperature = least + (temperature + own.dynatemp_range - least) * share**own.dynatemp_exponent
    depths -= depths.max()
    depths *= float(1 / max(temperature, 1e-30))
    tokens = left.tokens
    if depths.min() <= -DEEPEST:
        kept = np.flatnonzero(depths > -DEEPEST)
        tokens, depths = tokens[kept], depths[kept]
    chances = np.exp(depths, out=depths).astype(np.float64)
    chances *= 1 / chances.sum()
    return Candidates(tokens, chances)


def _zipf_count(chances: NDArray[np.float64], mu: float, vocabulary: int) -> int:
    ranks = _RANK_STEPS[: len(chances) - 1]
    with np.errstate(all="ignore"):  # a flat row, or one of a single token, has no exponent
        exponent = (ranks * np.log(chances[:-1] / chances[1:])).sum() / (ranks * ranks).sum()
        count = ((exponent - 1) * 2**mu / (1 - np.float64(vocabulary) ** (1 - exponent))) ** (1 / exponent)
    return int(min(count, vocabulary)) if count >= 1 else 1  # which NaN is not
