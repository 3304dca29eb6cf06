"""Reads a trace back. docs/traces.md describes the format."""

import json
import logging
from collections.abc import Callable
from typing import Any

from predictor.engine.trace import VERSION, Record
from predictor.errors import PredictorError
from predictor.files.reading import read_text

MOST_MIB = 256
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


def read_trace(path: str) -> list[list[Record]]:
    """Each answer's steps, with the answers in the order in which they began."""
    answers: dict[tuple[str, int], list[Record]] = {}
    torn = []
    for number, line in enumerate(read_text(path, "trace", MOST_MIB).split("\n"), 1):
        if not (line := line.strip().lstrip("\ufeff")):  # joined files may each have a byte order mark
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            # A killed run leaves the beginning of a line, and a later run goes on below it.
            if OPENING.startswith(line[: len(OPENING)]):
                torn.append(number)
                continue
            record = None
        _check(record, f"{path}, line {number}")
        answers.setdefault((record["run"], record["answer"]), []).append(record)
    if not answers:
        raise PredictorError(f"{path} holds no step of a trace; give a file that --trace wrote")
    if torn:
        logger.warning(
            "%s: left out %d unfinished line(s), the first being line %d", path, len(torn), torn[0]
        )
    return list(answers.values())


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
    nodes = len(record["draft_text"])
    for name in ("parents", "sources", "confidences", "margins"):
        if record[name] is not None and len(record[name]) != nodes:
            return name
    if not all(-1 <= parent < node for node, parent in enumerate(record["parents"])):
        return "parents"
    return None if all(node < nodes for node in record["path"]) else "path"
