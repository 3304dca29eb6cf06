"""Reads a data file: JSON objects with a `src`, one after another or in one array."""

from __future__ import annotations

import json
import logging
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from predictor.arguments import SEEDS
from predictor.errors import PredictorError
from predictor.files.reading import read_text
from predictor.options.kinds import is_unicode
from predictor.text.references import reference_texts

MAX_DATA_MIB = 1024
MAX_RECORD_DEPTH = 100

# Joining files leaves byte order marks inside the result, and Windows' `copy` ends it with Ctrl-Z.
_GAP = re.compile(r"[\s\ufeff\x1a]*")
_TOO_DEEP = f"nested over {MAX_RECORD_DEPTH} levels deep; flatten it"
_SHAPE = 'write an object such as {"src": "Hello"}'

logger = logging.getLogger("predictor")


@dataclass(frozen=True)
class Example:
    """One record of a data file. `prompt` never holds the record's last `tgt`."""

    line: int
    record: dict[str, Any]
    prompt: str | list[dict[str, str]]
    seed: int | None = None
    references: tuple[str, ...] = ()

    @property
    def settings(self) -> dict[str, object]:
        """What this record changes in the shared generation settings."""
        own = {"seed": self.seed, "reference": self.references or None}
        return {name: value for name, value in own.items() if value is not None}


def read_data_file(path: str) -> list[Example]:
    """Every record of the file, or an error that names the first bad line."""
    reader = _RecordReader(read_text(path, "data file", MAX_DATA_MIB))
    try:
        examples = [_example(reader.line, record) for record in reader]
    except PredictorError as error:
        raise PredictorError(f"{path}, line {reader.line}: {error}") from None
    if not examples:
        raise PredictorError(f"{path} holds no prompts; on each line, {_SHAPE}")
    for example in examples:
        if example.seed is None and example.record.get("seed") not in (None, ""):
            logger.warning("%s, line %d: seed is not an integer, so it seeds nothing", path, example.line)
            break
    return examples


class _RecordReader:
    """Yields top-level values, or the items of top-level arrays. `line` is where the latest one began."""

    def __init__(self, text: str) -> None:
        self.line = 1
        self._text = text
        self._offset = 0
        self._counted = 0  # `line` counts the line ends before this offset
        self._decoder = json.JSONDecoder(
            object_pairs_hook=_object_without_repeats,
            parse_float=_finite_or_none,
            parse_constant=_finite_or_none,
        )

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
            raise PredictorError(f"not valid JSON ({cause}, {place}); {_SHAPE}") from None
        except RecursionError:
            raise PredictorError(_TOO_DEEP) from None
        except PredictorError:
            raise
        except ValueError:  # Python's limit on the digits of an integer
            raise PredictorError("a number is too long; put it in quotes") from None
        return value


def _object_without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    result: dict[str, object] = {}
    for key, value in pairs:
        if result.setdefault(key, value) != value:
            raise PredictorError(f"the key {key!r:.80} has two values; remove one")
    return result


def _finite_or_none(spelling: str) -> float | None:
    """Python and pandas write NaN for a missing value. Copied to the output, it would not be JSON."""
    number = float(spelling)
    return number if math.isfinite(number) else None


def _example(line: int, record: object) -> Example:
    if not isinstance(record, dict):
        raise PredictorError(f"not a JSON object; {_SHAPE}")
    _refuse_deep_nesting(record)
    if "src" not in record:
        raise PredictorError(f'no "src" among the keys {list(record)!r:.120}; put the prompt under "src"')
    prompt = _prompt(record["src"], record.get("tgt"))
    if not is_unicode(json.dumps(prompt, ensure_ascii=False)):
        raise PredictorError("the prompt holds half of a surrogate pair, such as a cut emoji; remove it")
    return Example(line, record, prompt, _seed(record.get("seed")), reference_texts(record.get("reference")))


def _refuse_deep_nesting(record: dict[str, Any]) -> None:
    level: list[Any] = [record]
    for _ in range(MAX_RECORD_DEPTH):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return
    raise PredictorError(_TOO_DEEP)


def _prompt(src: object, tgt: object) -> str | list[dict[str, str]]:
    if isinstance(src, str):
        return src
    if isinstance(src, list) and src:
        if all(isinstance(turn, str) for turn in src):
            return src[0] if len(src) == 1 else _conversation(src, tgt)
        if all(_is_message(message) for message in src):
            return src
    raise PredictorError('"src" must be a string, a list of turns, or a list of role and content strings')


def _is_message(value: object) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(key), str) for key in ("role", "content"))


def _conversation(questions: list[str], answers: object) -> list[dict[str, str]]:
    # With one answer too few there is no telling whether the last belongs to the last question, and so
    # must be kept from the model.
    if (
        not isinstance(answers, list)
        or len(answers) != len(questions)
        or not all(isinstance(answer, str) for answer in answers[:-1])
    ):
        count = len(questions)
        raise PredictorError(
            f'"src" has {count} turns, so "tgt" must be a list of {count} strings; the last may be ""'
        )
    messages = []
    for question, answer in zip(questions, answers, strict=True):
        messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return messages[:-1]


def _seed(value: object) -> int | None:
    """Spreadsheets and data frames turn 7 into 7.0 or "7". Any other value is the user's own data."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) is not int and not (isinstance(value, str) and re.fullmatch(r"\s*-?\d+\s*", value)):
        return None
    try:
        return SEEDS.normalise(value)
    except ValueError:
        raise PredictorError(f'"seed" must be {SEEDS.accepts}; change or remove it') from None
