"""JSON values, one after another or in one array."""

import json
import re
from collections.abc import Iterator

from predictor.data.examples import SHAPE, TOO_DEEP
from predictor.errors import PredictorError
from predictor.files.json_values import decoder, is_spelt_alike

# Joining files leaves byte order marks inside the result, and Windows' `copy` ends it with Ctrl-Z.
_GAP = re.compile(r"[\s\ufeff\x1a]*")


class JsonRecords:
    """Yields top-level values, or the items of top-level arrays. `line` is where the latest one began."""

    def __init__(self, text: str) -> None:
        self.line = 1
        self._text = text
        self._offset = 0
        self._counted = 0  # `line` counts the line ends before this offset
        self._decoder = decoder(object_pairs_hook=_object_without_repeats)

    def __iter__(self) -> Iterator[object]:
        if self._take("["):
            yield from self._array_items()
            if self._next_character():
                raise PredictorError("text follows the array; use one array, or one object on each line")
        while self._next_character():
            yield self._value()
            self._take(",")  # left over from an array whose brackets were removed

    def _array_items(self) -> Iterator[object]:
        while not self._take("]"):
            yield self._value()
            if not self._take(",") and self._next_character() != "]":
                raise PredictorError("not valid JSON; the array needs a comma or its closing ] here")

    def _next_character(self) -> str:
        gap = _GAP.match(self._text, self._offset)
        assert gap is not None  # it matches the empty string
        self._offset = gap.end()
        self.line += self._text.count("\n", self._counted, self._offset)
        self._counted = self._offset
        return self._text[self._offset : self._offset + 1]

    def _take(self, character: str) -> bool:
        found = self._next_character() == character
        self._offset += found
        return found

    def _value(self) -> object:
        if self._text.startswith(("#", "//", "/*", "```"), self._offset):
            raise PredictorError("JSON has no comments or code fences; remove this line")
        try:
            value, self._offset = self._decoder.raw_decode(self._text, self._offset)
        except json.JSONDecodeError as error:
            place = f"column {error.colno}"
            if error.lineno != self.line:
                place = f"{error.lineno - self.line} line(s) further down"
            cause = error.msg.removesuffix(" at").removesuffix(" starting")
            raise PredictorError(f"not valid JSON ({cause}, {place}); {SHAPE}") from None
        except RecursionError:
            raise PredictorError(TOO_DEEP) from None
        return value


def _object_without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    result: dict[str, object] = {}
    for key, value in pairs:
        if key in result and not is_spelt_alike(result[key], value):
            raise PredictorError(f"the key {key!r:.80} has two values; remove one")
        result[key] = value
    return result
