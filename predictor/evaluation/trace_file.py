"""Reads a trace back. docs/traces.md describes the format."""

import io
import json
import logging
import marshal
import os
import sys
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from predictor.engine.trace import VERSION
from predictor.engine.trace_words import Record
from predictor.errors import PredictorError

MOST_MIB = 256
LONGEST_LINE = 1 << 20  # characters; a step with the longest draft has some 40,000
OPENING = '{"version": '

Test = Callable[[Any], bool]

logger = logging.getLogger("predictor")


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and -1e300 < value < 1e300


def _optional(test: Test) -> Test:
    return lambda value: value is None or test(value)


def _list_of(test: Test) -> Test:
    return lambda value: isinstance(value, list) and all(map(test, value))


FIELDS: dict[str, Test] = {
    **dict.fromkeys(("request", "answer", "step", "position"), _is_count),
    **dict.fromkeys(("run", "accepted_text", "closing_text"), _is_text),
    **dict.fromkeys(("step_s", "drafting_s"), lambda value: _is_number(value) and value >= 0),
    **dict.fromkeys(("confidences", "margins"), _optional(_list_of(_optional(_is_number)))),
    "draft_text": _list_of(_is_text),
    "parents": _list_of(lambda value: type(value) is int),
    "sources": _optional(_list_of(_is_text)),
    "path": _list_of(_is_count),
    "closing_token": _optional(_is_count),
    "finish_reason": _optional(_is_text),
}


def _is_chance(value: Any) -> bool:
    return _is_number(value) and 0 <= value < 1.001


def _is_strategy(value: Any) -> bool:
    tests: dict[str, Test] = {
        "drafter": _is_text,
        **dict.fromkeys(("policy", "verifier"), _optional(_is_text)),
        "verifier_options": lambda options: (
            isinstance(options, dict) and not any(isinstance(one, list | dict) for one in options.values())
        ),
    }
    return isinstance(value, dict) and all(key in value and test(value[key]) for key, test in tests.items())


# Older traces lack these, and only an answer's first step has the last three.
OPTIONAL_FIELDS: dict[str, Test] = {
    **dict.fromkeys(("target_probs", "plain_probs"), _list_of(_optional(_is_chance))),
    "target_ranks": _list_of(_optional(_is_count)),
    "reasons": _list_of(_optional(_is_text)),
    "prompt": _is_text,
    "prompt_tokens": _is_count,
    "strategy": _is_strategy,
}
BY_NODE = (
    *("parents", "sources", "confidences", "margins"),
    *("target_probs", "target_ranks", "plain_probs", "reasons"),
)


class _Store:
    """Steps in a temporary file, which goes when this does."""

    def __init__(self) -> None:
        descriptor, path = tempfile.mkstemp()
        os.unlink(path)
        weakref.finalize(self, os.close, descriptor)
        self._descriptor, self._size = descriptor, 0

    def add(self, record: Record) -> tuple[int, int]:
        """Returns where it lies: the offset and the size."""
        try:
            start, content = self._size, marshal.dumps(record)
        except ValueError:  # from Python 3.12 on, JSON may nest deeper than marshal
            raise PredictorError(
                "a step of the trace nests too deeply; give a file that --trace wrote"
            ) from None
        self._size += len(content)
        while content:
            content = content[os.write(self._descriptor, content) :]
        return start, self._size - start

    def read(self, offset: int, size: int) -> Record:
        record: Record = marshal.loads(os.pread(self._descriptor, size, offset))
        return record


class Steps:
    """An answer's steps, read one at a time."""

    __slots__ = ("_places", "_store")

    def __init__(self, store: _Store) -> None:
        self._store, self._places = store, array("q")

    def append(self, record: Record) -> None:
        self._places.extend(self._store.add(record))

    def __len__(self) -> int:
        return len(self._places) // 2

    def __iter__(self) -> Iterator[Record]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Record:
        return self._store.read(self._places[2 * index], self._places[2 * index + 1])


def read_trace(path: str) -> list[Steps]:
    """Each answer's steps, with the answers in the order in which they began."""
    answers: dict[tuple[str, int], Steps] = {}
    try:
        store = _Store()
        for record in _records(path):
            answers.setdefault((sys.intern(record["run"]), record["answer"]), Steps(store)).append(record)
    except OSError as error:
        raise PredictorError(
            f"cannot write a temporary file: {error.strerror}; set TMPDIR to a folder with room for the trace"
        ) from None
    return list(answers.values())


def _records(path: str) -> Iterator[Record]:
    torn = first_torn = steps = 0
    for number, line in _lines(path):
        if not (line := line.strip().lstrip("\ufeff")):  # joined files may each have a byte order mark
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            # A killed run leaves the beginning of a line, and a later run goes on below it.
            if OPENING.startswith(line[: len(OPENING)]):
                torn, first_torn = torn + 1, first_torn or number
                continue
            record = None
        _check(record, f"{path}, line {number}")
        steps += 1
        yield record
    if not steps:
        raise PredictorError(f"{path} holds no step of a trace; give a file that --trace wrote")
    if torn:
        logger.warning("%s: left out %d unfinished line(s), the first being line %d", path, torn, first_torn)


def _lines(path: str) -> Iterator[tuple[int, str]]:
    too_large = PredictorError(f"trace {path} is over the limit of {MOST_MIB} MiB; split it")
    try:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size > MOST_MIB << 20:
                raise too_large
            encoding, characters = json.detect_encoding(file.peek(4)[:4]), 0
            with io.TextIOWrapper(file, encoding) as text:
                for number, line in enumerate(iter(partial(text.readline, LONGEST_LINE + 1), ""), 1):
                    if (characters := characters + len(line)) > MOST_MIB << 20:  # a pipe has no size
                        raise too_large
                    if len(line) > LONGEST_LINE:
                        raise PredictorError(
                            f"{path}, line {number}: over the limit of {LONGEST_LINE} characters for a step; "
                            "give a file that --trace wrote"
                        )
                    yield number, line
    except OSError as error:
        raise PredictorError(f"cannot read trace {path}: {error.strerror}; check the path") from None
    except UnicodeError:
        raise PredictorError(f"{path} is not valid text; save the file as UTF-8") from None


def _check(record: Any, where: str) -> None:
    if not isinstance(record, dict) or not {"version", "request"} <= record.keys():
        raise PredictorError(f"{where}: not a step of a trace; give a file that --trace wrote")
    if record["version"] != VERSION:
        raise PredictorError(
            f"{where}: the trace has version {record['version']!r:.20}, and this predictor reads {VERSION}; "
            "use the predictor that wrote it"
        )
    if name := _faulty_field(record):
        raise PredictorError(f'{where}: "{name}" is missing or damaged; delete the line, or trace again')


def _faulty_field(record: Record) -> str | None:
    for name, test in FIELDS.items():
        if name not in record or not test(record[name]):
            return name
    for name, test in OPTIONAL_FIELDS.items():
        if record.get(name) is not None and not test(record[name]):
            return name
    nodes = len(record["draft_text"])
    for name in BY_NODE:
        if record.get(name) is not None and len(record[name]) != nodes:
            return name
    if not all(-1 <= parent < node for node, parent in enumerate(record["parents"])):
        return "parents"
    return None if all(node < nodes for node in record["path"]) else "path"
