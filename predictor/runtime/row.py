"""What a verifier knows about the distribution at one position."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from predictor.errors import PredictorError
from predictor.ops.noise import derive, noise_key, race_times, uniforms
from predictor.runtime.hidden_states import HiddenStates

TOKEN, PROBABILITY, RAW_LOGPROB = range(3)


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
        describe_all: Callable[[], NDArray[Any]],
    ) -> None:
        self._entries = entries  # one row of Ops.sample's result
        self._top_count = top_count
        self._seed = seed
        self._first_position = first_position  # of the step
        self._describe_all = describe_all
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

        It is free for the draw, the top tokens and the tokens drafted here. Others fetch the whole row.
        """
        return self._entry(token)[PROBABILITY]

    def raw_logprob(self, token: int) -> float:
        """The logarithm of the token's raw probability. It is free for the same tokens as `probability`."""
        return self._entry(token)[RAW_LOGPROB]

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

    @cached_property
    def _listed(self) -> list[list[float]]:
        return self._entries.tolist()  # type: ignore[no-any-return]

    @cached_property
    def _whole(self) -> NDArray[Any]:
        return self._describe_all()

    def _top(self, section: int) -> list[list[float]]:
        start = 1 + section * self._top_count
        return [entry for entry in self._listed[start : start + self._top_count] if entry[TOKEN] >= 0]

    def _entry(self, token: int) -> list[float]:
        for entry in self._listed:
            if entry[TOKEN] == token:
                return entry
        return self._whole[token].tolist()  # type: ignore[no-any-return]


class Rows(Sequence[Row]):
    """One request's rows in a step. Most are never looked at, so each is made when it is first asked for."""

    def __init__(
        self,
        entries: NDArray[Any],
        top_count: int,
        seed: int,
        positions: Sequence[int],
        describe_all: Callable[[int], NDArray[Any]],
        hidden: HiddenStates | None = None,
    ) -> None:
        self.hidden = hidden  # if the runner taps any
        self.entries = entries  # [rows, entries, 3], as Ops.sample returns them
        self.top_count = top_count
        self._seed = seed
        self._positions = positions
        self._describe_all = describe_all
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
            whole = partial(self._describe_all, range(len(self))[index])
            self._made[index] = Row(
                self.entries[index],
                self.top_count,
                self._seed,
                self._positions[0],
                self._positions[index],
                whole,
            )
        return self._made[index]


def require_numbers(rows: Rows) -> None:
    if rows.entries[:, 0, TOKEN].min() < 0:
        raise PredictorError(
            "the model's logits are not numbers; its weights are damaged, so download it again"
        )
