"""The time and memory that one rendering of a chat template may take."""

import re
import sys
import time
from collections.abc import Iterable, Mapping, MappingView, Sequence
from typing import Any, TypeVar

T = TypeVar("T")

SECONDS = 2.0  # of the thread's own CPU time, so that a busy machine refuses nothing
_SECONDS_PER_MESSAGE = 1e-4
_VALUE_CHARACTERS, _VALUE_GROWTH = 2**20, 16
_TOTAL_BYTES = 2**27
_NUMBER_BITS = 4096
_ITEM = 8  # characters that an item of a list counts for, beside its own
_CONTAINERS = (list, tuple, dict, set, range, MappingView)

# Filters and methods whose work is not bounded by the size of what they are given.
_PADDING = {"center", "ljust", "rjust", "zfill", "batch", "slice", "tojson"}
_SEARCHES = {"strip", "lstrip", "rstrip", "trim", "rfind", "rindex", "rsplit", "rpartition"}
_OTHERS = {"indent", "expandtabs", "replace", "join", "round", "sum", "format", "format_map"}
FORESEEN = _PADDING | _SEARCHES | _OTHERS


class OverLimit(Exception):
    pass


class Budget:
    """Checks each value as it is made, and beforehand where one operation could run away."""

    def __init__(self, given: object, messages: int) -> None:
        self._sizes: dict[int, tuple[object, int]] = {}  # holding a container keeps its id its own
        size = self.size(given)
        self._largest = _VALUE_CHARACTERS + _VALUE_GROWTH * size
        # A template that gathers its text in a variable copies all of it for each message.
        self._total = self._bytes_left = _TOTAL_BYTES + _VALUE_GROWTH * size * (messages + 4)
        self._seconds = SECONDS + _SECONDS_PER_MESSAGE * messages
        self._cpu_deadline = time.thread_time() + self._seconds
        self._next_look = time.monotonic() + self._seconds

    def tick(self) -> None:
        if time.monotonic() > self._next_look:  # this clock is the cheaper one, and never the slower
            left = self._cpu_deadline - time.thread_time()
            if left <= 0:
                raise OverLimit(f"it runs for more than {self._seconds:.2g} s")
            self._next_look = time.monotonic() + left

    def size(self, value: Any) -> int:
        """Roughly its length as text: a part that occurs twice counts twice."""
        if isinstance(value, str):
            return len(value)
        if isinstance(value, int):
            return value.bit_length() // 3
        if isinstance(value, range):
            return len(value) * _ITEM
        if not isinstance(value, _CONTAINERS):
            return _ITEM
        if id(value) not in self._sizes:
            items: Any = (*value, *value.values()) if isinstance(value, dict) else value
            size = sum(map(self.size, items)) + _ITEM * len(items)
            # Each level adds a share, which bounds the depth: hashing a deep tuple overflows the C stack.
            self._sizes[id(value)] = value, size + size // 64
        return self._sizes[id(value)][1]

    def made(self, value: T, is_new_throughout: bool = False) -> T:
        """`is_new_throughout` if a container's items may have been made with it, as by split."""
        self.tick()
        if isinstance(value, int):
            _allow_number(value.bit_length())
        self._allow(size := self.size(value))
        parts = _ITEM * size if is_new_throughout and isinstance(value, list) else 0
        self.spend(sys.getsizeof(value) + parts)
        return value

    def spend(self, amount: int) -> None:
        self._bytes_left -= amount
        if self._bytes_left < 0:
            raise OverLimit(f"it makes more than {self._total >> 20} MiB of values")

    def join(self, pieces: Iterable[str]) -> str:
        kept, size = [], 0
        for piece in pieces:
            self._allow(size := size + len(piece))
            kept.append(piece)
        return self.made("".join(kept))

    def foresee_operator(self, operator: str, left: Any, right: Any) -> None:
        if operator == "**" and isinstance(left, int) and isinstance(right, int):
            _allow_number((abs(left).bit_length() - 1) * right)
        elif operator == "*":
            for repeated, times in ((left, right), (right, left)):
                if isinstance(times, int) and isinstance(repeated, Sequence):
                    self._allow(self.size(repeated) * times)
        elif operator == "%" and isinstance(left, str):
            self.foresee("format", left, right if isinstance(right, tuple) else [right])

    def foresee(self, name: str, subject: Any, arguments: Sequence[Any]) -> None:
        """Refuses a filter or method of FORESEEN by the most that it could make or do."""
        size, longest = self.size(subject), self._longest(arguments)
        widest = max([longest, *(abs(value) for value in arguments if isinstance(value, int))])
        if name in _PADDING:
            self._allow(widest)
        elif name in _SEARCHES:  # each character of the one may meet each of the other
            self._allow(size * longest // 1024)
        elif name == "indent":
            self._allow((len(str(subject).splitlines()) + 1) * widest)
        elif name == "expandtabs":
            self._allow(str(subject).count("\t") * widest)
        elif name == "replace":
            self._allow(max((str(subject).count(str(old)) for old in arguments), default=0) * longest)
        elif name == "join":
            self._allow(len(subject) * longest)
        elif name == "round":
            _allow_number(3 * widest)
        elif name == "sum":  # of lists, each step copies the sum so far
            self._allow(len(subject) * size // 1024 if any(isinstance(v, Sequence) for v in arguments) else 0)
        else:
            self._foresee_format(str(subject), arguments)

    def _foresee_format(self, text: str, arguments: Sequence[Any]) -> None:
        if re.search(r"[%)][-+ #.\d]*\*|(?<!\{)\{[^{}:]*:[^{}]*\{", text):
            raise OverLimit("it takes the width of a format from a value")
        fields = re.findall(r"[%)][-+ #.\d]*|:[^{}:]*\}", text)
        widths = sum(int(digits[:30]) for field in fields for digits in re.findall(r"[1-9]\d*", field))
        values = [
            v for value in arguments for v in (value.values() if isinstance(value, Mapping) else [value])
        ]
        self._allow(widths + (text.count("%") + text.count("{")) * self._longest(values))

    def _longest(self, values: Iterable[Any]) -> int:
        return max(map(self.size, values), default=0)

    def _allow(self, size: int) -> None:
        if size > self._largest:
            raise OverLimit(f"it makes a value of more than {self._largest} characters")


def _allow_number(bits: int) -> None:
    if bits > _NUMBER_BITS:
        raise OverLimit(f"it makes a number of more than {_NUMBER_BITS} bits")
