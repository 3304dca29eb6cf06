"""Finds the answers of an earlier run that still fit the data file, wherever their lines have moved."""

from __future__ import annotations

import contextlib
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from predictor.cli.line_formats import AnswerLines, LineFormat, line_format
from predictor.cli.pending import read_pending
from predictor.cli.resume import START_OVER
from predictor.data.examples import Example
from predictor.errors import PredictorError
from predictor.files.json_values import decoder

_decode = decoder().decode


@dataclass
class Finished:
    """A failed line is not finished, and is tried again."""

    lines: int = 0  # at the start of the output, that stand as they are
    size: int = 0  # of those, in bytes
    others: list[tuple[int, bytes]] = field(default_factory=list)  # all later answers, at their old indices
    waiting: dict[int, bytes] = field(default_factory=dict)  # those that still fit, at their new indices
    unwanted: list[bytes] = field(default_factory=list)  # and those that don't

    @property
    def count(self) -> int:
        return self.lines + len(self.waiting)

    def missing(self, total: int) -> list[int]:
        return [index for index in range(self.lines, total) if index not in self.waiting]


def read_finished(output_path: str, examples: Sequence[Example], details: bool = False) -> Finished:
    finished, format = Finished(), line_format(examples, details)
    pending = dict.fromkeys(entry for entry in read_pending(output_path) if _parsed(entry[1], format))
    for index, (line, answer, end) in enumerate(_output_lines(output_path, format)):
        pending.pop((index, line), None)
        if index == finished.lines < len(examples) and format.stands(answer, examples[index]):
            finished.lines, finished.size = index + 1, end
        else:
            pending[index, line] = None
    answers = []
    for index, line in sorted(pending):
        if (parsed := _parsed(line, format)) and not format.is_failure(parsed):
            finished.others.append((index, line))
            answers.append(parsed)
    for (_, line), answer, place in zip(
        finished.others, answers, _places(finished, answers, examples, format), strict=True
    ):
        if place is None:
            finished.unwanted.append(line)
        else:
            finished.waiting[place] = format.rewritten(answer, examples[place]) or line
    if finished.unwanted and not finished.count:
        raise PredictorError(
            f"cannot resume {output_path}: it answers none of the data file's prompts; "
            f"give the data file that it began with, or {START_OVER}"
        )
    return finished


def _places(
    finished: Finished, answers: Sequence[dict[str, Any]], examples: Sequence[Example], format: LineFormat
) -> list[int | None]:
    """Each answer's new index. Among lines that ask alike, it keeps its own, or else takes the first free."""
    if not answers:
        return []
    asked = [format.question_of(answer) for answer in answers]
    free = {index: format.question(examples[index]) for index in range(finished.lines, len(examples))}
    places: list[int | None] = []
    for (index, _), question in zip(finished.others, asked, strict=True):
        stays = index in free and free[index] == question
        places.append(index if stays else None)
        if stays:
            del free[index]
    alike: defaultdict[str | None, deque[int]] = defaultdict(deque)
    for index, question in free.items():
        alike[question].append(index)
    return [
        alike[question].popleft() if place is None and alike[question] else place
        for place, question in zip(places, asked, strict=True)
    ]


def answer_lines(output_path: str) -> Iterator[dict[str, Any]]:
    return (answer for _, answer, _ in _output_lines(output_path, AnswerLines(False, None)))


def _output_lines(output_path: str, format: LineFormat) -> Iterator[tuple[bytes, dict[str, Any], int]]:
    """Each whole line, parsed too, and the offset of its end."""
    with contextlib.suppress(FileNotFoundError), open(output_path, "rb") as file:
        for number, line in enumerate(file, start=1):
            if not line.endswith(b"\n") or not line.strip():
                continue
            if answer := _parsed(line, format):
                yield line, answer, file.tell()
            elif file.read(1):  # the last one is torn, though an editor or a power cut gave it a line end
                raise PredictorError(
                    f"cannot resume {output_path}: line {number} is not an answer; delete it, or {START_OVER}"
                )


def _parsed(line: bytes, format: LineFormat) -> dict[str, Any] | None:
    try:
        answer = _decode(line.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return None
    return answer if isinstance(answer, dict) and format.key in answer else None
