"""DRY: biases against each token that would extend a repeat of a row's history."""

import math
from array import array
from bisect import bisect_left
from collections.abc import Callable, Sequence

from predictor.arguments import GenerationSettings

LARGEST_PENALTY = 1e30  # that the sampling op takes


class Dry:
    """For one request's step. A row's history is the committed text and its ancestors."""

    def __init__(
        self, settings: GenerationSettings, tokens: Sequence[int], spell: Callable[[int], bytes]
    ) -> None:
        self._settings, self._spell = settings, spell
        self._window = settings.dry_penalty_last_n if settings.dry_penalty_last_n >= 0 else 1 << 31
        self._committed = array("i", tokens[max(len(tokens) - self._window, 0) :])
        self._breakers = [text.encode() for text in settings.dry_sequence_breakers]
        self._breaks: dict[int, bool] = {}
        # No longer repeat has a larger penalty.
        growth = math.log(settings.dry_base)
        self._longest = settings.dry_allowed_length + (min(int(88.7 / growth), self._window) if growth else 0)

    def biases(self, ancestors: Sequence[int]) -> dict[int, float]:
        own, history = self._settings, self._committed + array("i", ancestors)
        del history[: max(len(history) - self._window, 0)]
        allowed, width = own.dry_allowed_length, history.itemsize
        if len(history) <= allowed or any(map(self._is_breaker, history[-allowed:])):
            return {}
        text, most = history.tobytes(), 0
        lengths: dict[int, int] = {}  # of the longest repeat that each token would extend
        ending, start = text[-allowed * width :], len(text)
        while (start := text.rfind(ending, 0, min(start + len(ending) - 1, len(text) - width))) >= 0:
            after, misalignment = divmod(start + len(ending), width)
            if misalignment or self._is_breaker(token := history[after]):
                continue
            most = most or self._unbroken(history)
            if (known := lengths.get(token, allowed - 1)) < min(most, after):

                def differs(length: int, after: int = after) -> bool:
                    return history[after - length : after] != history[-length:]

                lengths[token] = known + bisect_left(
                    range(known + 1, min(most, after) + 1), True, key=differs
                )
        return {
            token: -min(own.dry_multiplier * own.dry_base ** (length - allowed), LARGEST_PENALTY)
            for token, length in lengths.items()
        }

    def _unbroken(self, history: Sequence[int]) -> int:
        """The longest repeat that counts: it stops at the latest breaker."""
        latest = reversed(history[-self._longest :])
        return next((count for count, token in enumerate(latest) if self._is_breaker(token)), self._longest)

    def _is_breaker(self, token: int) -> bool:
        if token not in self._breaks:
            spelling = self._spell(token)
            self._breaks[token] = any(breaker in spelling for breaker in self._breakers)
        return self._breaks[token]
