"""What a verifier knows about the distribution at one position."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from numbers import Integral
from typing import Any, NamedTuple, cast, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from predictor.errors import PredictorError
from predictor.ops.noise import derive, noise_key, race_times, uniforms
from predictor.runtime.candidates import OpFilters
from predictor.runtime.hidden_states import HiddenStates
from predictor.state.draft import Distribution

TOKEN, PROBABILITY, RAW_LOGPROB = range(3)
WIDE_TOP = 128  # tokens that nearly always hold all that top_p leaves, at a fraction of a whole row's cost
MAX_PROPOSALS = MAX_SINGLE_LOOK_UPS = 16  # about what a whole row costs


class Query(NamedTuple):
    """What a row's summary is made again for."""

    tokens: tuple[int, ...] | None = ()  # None for all
    top_count: int = 1
    wants_entropy: bool = False
    filters: OpFilters | None = None  # in place of the request's
    key: tuple[int, int] | None = None  # of another draw


def step_key(seed: int, first_position: int, position: int, stream: int) -> tuple[int, int]:
    """The key of noise that no other step meets.

    A rule may look at rows beyond the one where it cuts. If the next step met their noise again, it would be
    noise that is known to have led to that cut, and so be biased.
    """
    return noise_key(derive(seed, first_position), position, stream)


class Row:
    """The target's distribution for one token of an answer.

    "Raw" is the model's own distribution. Everything else is after penalties, temperature and the request's
    filters: what plain decoding draws from. Under greedy decoding that is all on the top token.
    """

    position: int
    """How many tokens of the answer come before this one."""

    def __init__(
        self,
        entries: NDArray[Any],
        top_count: int,
        seed: int,
        first_position: int,
        position: int,
        look_up: Callable[[Query], NDArray[Any]],
        is_adjusted: bool,
    ) -> None:
        self._entries = entries  # one row of Ops.sample's result
        self._top_count = top_count
        self._seed = seed
        self._first_position = first_position  # of the step
        self._look_up = look_up
        self._is_adjusted = is_adjusted  # by a penalty, a bias or a ban
        self._single_look_ups = 0
        self.position = position

    @property
    def drawn(self) -> int:
        """The token that plain decoding emits here."""
        return int(self._entries.item(0, TOKEN))

    @property
    def top_tokens(self) -> list[int]:
        """The verifier's `top_count` most likely tokens after penalties, best first; never a banned one."""
        return [int(entry[TOKEN]) for entry in self._top(0)]

    @property
    def top_probs(self) -> list[float]:
        """Their probabilities: 0 for those that a filter removed."""
        return [entry[PROBABILITY] for entry in self._top(0)]

    @property
    def raw_top_tokens(self) -> list[int]:
        """Like `top_tokens`, in the model's own distribution."""
        return [int(entry[TOKEN]) for entry in self._top(1)]

    @property
    def raw_top_probs(self) -> list[float]:
        """Their raw probabilities."""
        return [math.exp(entry[RAW_LOGPROB]) for entry in self._top(1)]

    def probability(self, token: int) -> float:
        """The chance that plain decoding draws this token.

        It is free for the draw, the top tokens and the tokens drafted here. Others ask the sampler again.
        """
        return self._entry(token)[PROBABILITY]

    def raw_logprob(self, token: int) -> float:
        """The logarithm of the token's raw probability. It is free for the same tokens as `probability`."""
        return self._entry(token)[RAW_LOGPROB]

    def unfiltered_probability(self, token: int) -> float:
        """The token's probability after biases and penalties, at temperature 1 and before any filter.

        It tells how close a token came under greedy decoding too.
        """
        if not self._is_adjusted:
            return math.exp(self.raw_logprob(token))
        return float(self._look_up(Query((token,), filters=OpFilters()))[-1, PROBABILITY])

    @property
    def entropy(self) -> float:
        """Of `probability`, in nats: 0 under greedy decoding. It does not fetch the row."""
        if not self._is_all_listed:
            return self._entropies[0]
        return max(-sum(chance * math.log(chance) for chance in self.top_probs if chance > 0), 0.0)

    @property
    def raw_entropy(self) -> float:
        """The same of the model's own distribution."""
        return self._entropies[1]

    def support(self) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """The tokens that plain decoding can draw here, and their probabilities.

        It fetches the whole row only if the filters leave over a hundred.
        """
        tokens, chances = self._support
        return tokens.copy(), chances.copy()

    def draw_residual(self, drafted: int | Distribution, weight: float = 1.0, stream: int = 1) -> int | None:
        """A token drawn in proportion to `max(0, weight * p - q)`, or None in proportion to `1 - weight`.

        p is `probability`. q is one of `Draft.distributions`, or else all on this token. It is None too if
        nothing is left. The noise is keyed as in `uniform`, but apart from it.
        """
        is_copy, theirs = isinstance(drafted, Integral), cast(Distribution, drafted)
        low, high = self._step_key(stream)
        key = partial(noise_key, high << 32 | low)
        if is_copy and weight < 1:  # what is left is known, so None needs no proposal
            passing = weight * self.probability(cast(int, drafted))
            if uniforms(key(0, 3), 0)[0] * (1 - passing) < 1 - weight:
                return None
            weight = 1
        # A proposal from p ends in each outcome in those proportions, and costs far less than a whole row.
        for turn in range(0 if self._is_all_listed else MAX_PROPOSALS):
            coin = uniforms(key(turn, 1), 0)[0]
            if coin >= weight:
                return None
            entry = self._look_up(Query(key=key(turn)))[0]
            token = int(entry[TOKEN])
            if is_copy or isinstance(theirs, Row):
                q = token == drafted if is_copy else theirs.probability(token)
            else:
                q = _chances_of(theirs, np.array([token]))[0]
            if coin * entry[PROBABILITY] > q:
                return token
        tokens, chances = self._support
        left = weight * chances - (tokens == drafted if is_copy else _chances_of(theirs, tokens))
        ends = np.cumsum(np.maximum(left, 0))
        place = ends.searchsorted(uniforms(key(0, 2), 0)[0] * (ends[-1] + 1 - weight), "right")
        return int(tokens[place]) if place < len(tokens) else None

    def probabilities(self) -> NDArray[np.float64]:
        """The whole row of `probability`, by token id."""
        return self._whole[:, PROBABILITY].copy()

    def raw_logprobs(self) -> NDArray[np.float64]:
        """The whole row of `raw_logprob`, by token id."""
        return self._whole[:, RAW_LOGPROB].copy()

    def uniform(self, stream: int = 1) -> float:
        """A number in (0, 1), fixed by the request's seed, the step, the position and `stream`.

        Streams are numbered from 0, and are independent of each other.
        """
        return float(uniforms(self._step_key(stream), 0)[0])

    def draw(self, tokens: Sequence[int] | NDArray[Any], weights: ArrayLike, stream: int = 0) -> int:
        """The keyed draw of one of `tokens`, in proportion to `weights`.

        Stream 0 is the noise behind `drawn`, the same in every step. The others are keyed as in `uniform`.
        """
        if len(tokens) == 1:
            return int(tokens[0])
        key = self._step_key(stream) if stream else noise_key(self._seed, self.position)
        return int(tokens[int(np.argmax(np.asarray(weights) / race_times(key, tokens)))])

    def _step_key(self, stream: int) -> tuple[int, int]:
        return step_key(self._seed, self._first_position, self.position, stream)

    @property
    def _is_all_listed(self) -> bool:
        """Whether the top tokens are all that can be drawn."""
        return self._listed[self._top_count][PROBABILITY] == 0 or self._listed[1][PROBABILITY] >= 1

    @cached_property
    def _listed(self) -> list[list[float]]:
        return self._entries.tolist()  # type: ignore[no-any-return]

    @cached_property
    def _whole(self) -> NDArray[Any]:
        return self._look_up(Query(None))[3:]

    @cached_property
    def _entropies(self) -> list[float]:
        return [max(value, 0.0) for value in self._look_up(Query(wants_entropy=True))[-1, 1:].tolist()]

    @cached_property
    def _support(self) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        entries = self._entries[1 : 1 + self._top_count]
        if not self._is_all_listed:
            wide = self._look_up(Query(top_count=WIDE_TOP))
            entries = wide[1 : 1 + len(wide) // 2]
            entries = self._whole if entries[-1, PROBABILITY] > 0 else entries
        possible = entries[entries[:, PROBABILITY] > 0]
        return possible[:, TOKEN].astype(np.int64), possible[:, PROBABILITY]

    def _top(self, section: int) -> list[list[float]]:
        start = 1 + section * self._top_count
        return [entry for entry in self._listed[start : start + self._top_count] if entry[TOKEN] >= 0]

    def _entry(self, token: int) -> list[float]:
        for entry in self._listed:
            if entry[TOKEN] == token:
                return entry
        self._single_look_ups += 1
        is_single = self._single_look_ups <= MAX_SINGLE_LOOK_UPS and "_whole" not in vars(self)
        for entry in (
            self._look_up(Query((token,)))[-1:] if is_single else self._whole[token : token + 1]
        ).tolist():
            if entry[TOKEN] == token:
                return entry  # type: ignore[no-any-return]
        return [token, 0.0, -math.inf]  # a draft model's vocabulary may be shorter than the target's


def _chances_of(distribution: Distribution, tokens: NDArray[np.int64]) -> NDArray[np.float64]:
    """Its vocabulary may be shorter."""
    dense = np.zeros(tokens.max() + 1)
    if isinstance(distribution, Row):
        own, chances = distribution.support()
        dense[own[own < len(dense)]] = chances[own < len(dense)]
    else:
        chances = distribution.probabilities()[: len(dense)]
        dense[: len(chances)] = chances
    return dense[tokens]


class Rows(Sequence[Row]):
    """One request's rows in a step. Most are never looked at, so each is made when it is first asked for."""

    def __init__(
        self,
        entries: NDArray[Any],
        top_count: int,
        seed: int,
        positions: Sequence[int],
        look_up: Callable[[int, Query], NDArray[Any]],
        hidden: HiddenStates | None,
        unadjusted_from: float,
        rewrite: Callable[[int, NDArray[Any], Query], NDArray[Any]] | None = None,
    ) -> None:
        """`rewrite` is for a row's own entries, where the host has filters to add."""
        self._rewrite = rewrite
        self.hidden = hidden  # if the runner taps any
        self.entries = entries  # [rows, entries, 3], as Ops.sample returns them
        self.top_count = top_count
        self._seed = seed
        self._positions = positions
        self.look_up = look_up
        self._unadjusted_from = unadjusted_from  # the first position at which no logit is changed
        self._made: dict[int, Row] = {}

    def __len__(self) -> int:
        return len(self._positions)

    @overload
    def __getitem__(self, index: int) -> Row: ...

    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...

    def __getitem__(self, index: int | slice) -> Row | list[Row]:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        if index not in self._made:
            row, entries = range(len(self))[index], self.entries[index]
            look_up = partial(self.look_up, row)
            self._made[index] = Row(
                self._rewrite(row, entries, Query(top_count=self.top_count)) if self._rewrite else entries,
                self.top_count,
                self._seed,
                self._positions[0],
                self._positions[index],
                look_up,
                self._positions[index] < self._unadjusted_from,
            )
        return self._made[index]


def raw_top(row: Row, count: int) -> list[tuple[int, float]]:
    """The model's likeliest tokens, with their logprobs."""
    return [(token, row.raw_logprob(token)) for token in row.raw_top_tokens[:count]]


def require_numbers(rows: Rows) -> None:
    if rows.entries[:, 0, TOKEN].min() < 0:
        raise PredictorError(
            "the model's logits are not numbers; its weights are damaged, so download it again"
        )
