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
from predictor.files.json_values import decoder, is_spelt_alike, json_pieces
from predictor.files.reading import STANDARD_INPUT, read_standard_input, read_text
from predictor.options.kinds import Integer, is_unicode
from predictor.text.prompt import as_messages
from predictor.text.references import reference_texts

MAX_DATA_MIB = 1024
MAX_RECORD_DEPTH = 100
PROMPT_KEYS = frozenset({"src", "tgt", "seed", "reference"})  # all that an answer may depend on

# Joining files leaves byte order marks inside the result, and Windows' `copy` ends it with Ctrl-Z.
_GAP = re.compile(r"[\s\ufeff\x1a]*")
_WRITTEN_SEEDS = Integer(-(2**63), 2**64 - 1)
_TOO_DEEP = f"nested over {MAX_RECORD_DEPTH} levels deep; flatten it"
_SHAPE = 'write an object such as {"src": "Hello"}'

logger = logging.getLogger("predictor")


@dataclass(frozen=True)
class Example:
    """One record of a data file. `prompt` never holds the record's last `tgt`."""

    line: int
    record: dict[str, Any]
    prompt: str | list[dict[str, Any]]
    seed: int | None = None
    references: tuple[str, ...] = ()

    @property
    def settings(self) -> dict[str, object]:
        """What this record changes in the shared generation settings."""
        own = {"seed": self.seed, "reference": self.references or None}
        return {name: value for name, value in own.items() if value is not None}


def read_data_file(path: str) -> list[Example]:
    """Every record of the file, or an error that names the first bad line. "-" is standard input."""
    if path == "-":
        path, reader = STANDARD_INPUT, _RecordReader(read_standard_input(MAX_DATA_MIB))
    else:
        reader = _RecordReader(read_text(path, "data file", MAX_DATA_MIB))
    try:
        examples = [example_of(reader.line, record) for record in reader]
    except PredictorError as error:
        raise PredictorError(f"{path}, line {reader.line}: {error}") from None
    if not examples:
        raise PredictorError(f"{path} holds no prompts; on each line, {_SHAPE}")
    for example in examples:
        if (seed := example.record.get("seed")) not in (None, "") and not _is_integer(seed):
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
            raise PredictorError(f"not valid JSON ({cause}, {place}); {_SHAPE}") from None
        except RecursionError:
            raise PredictorError(_TOO_DEEP) from None
        return value


def _object_without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    result: dict[str, object] = {}
    for key, value in pairs:
        if key in result and not is_spelt_alike(result[key], value):
            raise PredictorError(f"the key {key!r:.80} has two values; remove one")
        result[key] = value
    return result


def example_of(line: int, record: object) -> Example:
    if not isinstance(record, dict):
        raise PredictorError(f"not a JSON object; {_SHAPE}")
    _refuse_deep_nesting(record)
    if "src" not in record:
        raise PredictorError(f'no "src" among the keys {list(record)!r:.120}; put the prompt under "src"')
    prompt = _prompt(record["src"], record.get("tgt"))
    if not all(map(is_unicode, json_pieces(prompt))):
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


def _prompt(src: object, tgt: object) -> str | list[dict[str, Any]]:
    if isinstance(src, str):
        return src
    if isinstance(src, list) and src:
        if all(isinstance(turn, str) for turn in src):
            return src[0] if len(src) == 1 else _conversation(src, tgt)
        if all(isinstance(message, dict) for message in src):
            return as_messages(src)
    raise PredictorError('"src" must be a string, a list of turns, or a list of role/content messages')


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


def _is_integer(value: object) -> bool:
    """Spreadsheets and data frames turn 7 into 7.0 or "7"."""
    if isinstance(value, str):
        return re.fullmatch(r"\s*-?\d+\s*", value) is not None
    return type(value) is int or (isinstance(value, float) and (value.is_integer() or math.isinf(value)))


def _seed(value: Any) -> int | None:
    """As on the server, -1 asks for no seed and other 64-bit values wrap. Anything else is users' data."""
    if not _is_integer(value):
        return None
    try:
        seed = _WRITTEN_SEEDS.normalise(int(value))
    except (ValueError, OverflowError):
        raise PredictorError('"seed" must be an integer of at most 64 bits; change or remove it') from None
    return None if seed == -1 else seed % (SEEDS.most + 1)
