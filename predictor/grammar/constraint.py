"""One request's grammar: what it allows after the committed text, and after each node of a draft.

One matcher is walked to a place and rolled back. What it says there is kept, so each mask is computed once,
whether the drafter, the sampler or the commit asks for it.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from predictor.errors import PredictorError
from predictor.grammar.vocabulary import Vocabulary
from predictor.ops.operands import blank_masks
from predictor.state.draft import Draft

# Of a thread's own time, for one mask. llguidance's limits let an ambiguous grammar stall a whole batch.
LONGEST_SECONDS = 0.25
KEPT_PLACES = 16  # of the committed text, whose masks a draft model may want again as it catches up


class Place:
    """A text that the grammar allows."""

    __slots__ = ("children", "depth", "fault", "is_complete", "mask", "parent", "token")

    def __init__(self, parent: Place | None, token: int) -> None:
        self.parent, self.token = parent, token
        self.depth: int = parent.depth + 1 if parent else 0
        self.children: dict[int, Place] = {}
        self.mask: NDArray[np.int32] | None = None
        self.is_complete = False  # nothing can follow. It is known once there is a mask
        self.fault = ""  # why the matcher failed here


class Constraint:
    def __init__(
        self, matcher: Any, new_matcher: Callable[[], Any], vocabulary: Vocabulary, ends: NDArray[np.int64]
    ) -> None:
        self._matcher, self._new_matcher, self._vocabulary = matcher, new_matcher, vocabulary
        self._ends = frozenset(ends.tolist())
        size = vocabulary.eos_token_id
        # The matcher's masks have one more bit, for its own end. Past the vocabulary, no reader heeds it.
        self._nothing, self._end_byte = bytes(4 * (size // 32 + 1)), size // 8
        self._only_end = (1 << size).to_bytes(len(self._nothing), "little")
        self._end_mask = blank_masks(size)[0]
        np.bitwise_or.at(self._end_mask, ends // 32, (1 << ends % 32).astype(np.int32))
        self._committed = [Place(None, -1)]
        self._consumed = self._committed[:]  # the places down to the matcher's

    @property
    def place(self) -> Place:
        """After the committed text."""
        return self._committed[-1]

    def commit(self, token: int) -> bool:
        """Whether the text is now complete. A matcher's failure is raised, and never passes for that."""
        before = self.place
        self._committed.append(place := self.child(before, token))
        before.children = {token: place}
        if len(self._committed) > KEPT_PLACES:
            self._committed[-KEPT_PLACES].mask = None
        is_complete = self.is_complete(place)
        if place.fault:
            raise PredictorError(
                f"the grammar failed after {place.depth} tokens of the answer ({place.fault}); simplify it"
            )
        return is_complete

    def masks(self, output_length: int, draft: Draft, skipped: int) -> list[NDArray[np.int32] | None]:
        """For the row after that much of the answer, and then each node's, without the first `skipped`.

        A row from which nothing can be emitted has none.
        """
        places: list[Place | None] = [self._committed[output_length]]
        for token, parent in zip(draft.tokens, draft.parents, strict=True):
            before = places[parent + 1]
            places.append(self.after(before, token) if before else None)
        for node in sorted(range(len(draft)), key=draft.paths.__getitem__):  # the matcher's shortest way
            if node + 1 >= skipped and (place := places[node + 1]):
                self._mask(place)
        return [None if not place or self.is_complete(place) else place.mask for place in places[skipped:]]

    def allowed_count(self, tokens: Sequence[int]) -> int:
        """How many of these may follow the committed text. Those after its end count, as they are dropped."""
        place = self.place
        for count, token in enumerate(tokens):
            if self.is_complete(place):
                break
            if not self._is_in_mask(place, token):
                return count
            place = self.child(place, token)
        return len(tokens)

    def after(self, place: Place, token: int) -> Place | None:
        """None if the token can't follow. Short of a mask, a rare one may pass that the mask then lacks."""
        if token in place.children:
            return place.children[token]
        if place.mask is not None:
            is_allowed = self._is_in_mask(place, token)
        else:
            native_token = self._vocabulary.eos_token_id if token in self._ends else token
            is_allowed = self._ask(place, lambda matcher: matcher.validate_tokens([native_token])) == 1
        return self.child(place, token) if is_allowed else None

    def forced(self, place: Place) -> tuple[list[int], bool]:
        """The tokens of the text that must follow, and whether the masks allow no others.

        The text's end may instead be the beginning of a longer token.
        """
        if not (data := self._ask(place, lambda matcher: matcher.compute_ff_bytes())):
            return [], False
        if tokens := self._ask(place, lambda matcher: matcher.compute_ff_tokens()):
            return tokens, True
        return self._vocabulary.native.tokenize_bytes(data), False

    def is_complete(self, place: Place) -> bool:
        self._mask(place)
        return place.is_complete

    def _is_in_mask(self, place: Place, token: int) -> bool:
        is_known = token < self._vocabulary.eos_token_id
        return is_known and bool(self._mask(place).item(token // 32) >> token % 32 & 1)

    def child(self, place: Place, token: int) -> Place:
        """For a token that is known to be allowed."""
        if token not in place.children:
            place.children[token] = Place(place, token)
        return place.children[token]

    def _mask(self, place: Place) -> NDArray[np.int32]:
        if place.mask is None:
            started = time.thread_time()
            data = self._ask(place, lambda matcher: matcher.compute_bitmask())
            if place.depth and time.thread_time() - started > LONGEST_SECONDS:
                data, place.fault = (
                    None,
                    f"one token took over {LONGEST_SECONDS} s, as the grammar is too ambiguous",
                )
            words = np.frombuffer(data or self._nothing, np.int32, len(self._end_mask))
            place.is_complete = not data or data in (self._only_end, self._nothing)
            if data == self._nothing:
                place.fault = "no token can follow"
            may_end = data and data[self._end_byte] & self._only_end[self._end_byte]
            place.mask = words | self._end_mask if may_end else words
        return place.mask

    def _ask(self, place: Place, question: Callable[[Any], Any]) -> Any:
        """None after an end token, or if the matcher fails there. It never recovers, so it is replaced."""
        if place.fault or place.token in self._ends:
            return None
        self._walk_to(place)
        answer = question(self._matcher)
        if not self._matcher.is_error():
            return answer
        place.fault = brief(self._matcher.get_error())
        self._matcher, self._consumed = self._new_matcher(), self._committed[:1]
        return None

    def _walk_to(self, place: Place) -> None:
        consumed, missing = self._consumed, []
        while place.depth >= len(consumed) or consumed[place.depth] is not place:
            missing.append(place)
            assert place.parent
            place = place.parent
        if surplus := len(consumed) - 1 - place.depth:
            self._matcher.rollback(surplus)
            del consumed[-surplus:]
        if missing:
            consumed += reversed(missing)
            self._matcher.consume_tokens([one.token for one in reversed(missing)])


def brief(error: str) -> str:
    """One line of llguidance's error."""
    lines = (
        error.partition("<backtrace>")[0]
        .replace("<non-verbose/>", "")
        .replace("NoExtensionBias", "no text can follow")
        .splitlines()
    )
    return f"{' '.join(' '.join(line for line in lines if line.strip(' ^')).split()):.300}"
