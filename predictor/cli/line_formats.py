"""How an output line is matched with the record that it answers, for resuming."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from predictor.cli.output_lines import ANSWER_KEYS, encode_line, is_failure, own_values
from predictor.data.examples import PROMPT_KEYS, Example, by_plain_name, example_of
from predictor.data.template import PromptTemplate
from predictor.errors import PredictorError
from predictor.files.json_values import is_spelt_alike

Line = dict[str, Any]


class LineFormat(Protocol):
    key: str  # that each of its lines has

    def is_failure(self, line: Line) -> bool: ...

    def question(self, example: Example) -> str:
        """Equal for records that get the same answer."""

    def question_of(self, line: Line) -> str | None: ...

    def stands(self, line: Line, example: Example) -> bool:
        """Whether it answers the record, and needs no change."""

    def rewritten(self, line: Line, example: Example) -> bytes | None:
        """For a record that asks the same. None if the line needs no change."""


def line_format(examples: Sequence[Example], details: bool) -> LineFormat:
    if examples and examples[0].is_request:
        return BatchLines()
    return AnswerLines(details, examples[0].template if examples else None)


class AnswerLines:
    key = "output"

    def __init__(self, details: bool, template: PromptTemplate | None) -> None:
        self._details, self._template = details, template

    def is_failure(self, line: Line) -> bool:
        return is_failure(line)

    def question(self, example: Example) -> str:
        # The order of a schema's keys counts, and that of a message's does not.
        return _digest([json.dumps(example.prompt, sort_keys=True), sorted(example.settings.items())])

    def question_of(self, line: Line) -> str | None:
        if self._template:  # its fields may have moved aside
            line = line | {key: line[f"input_{key}"] for key in ANSWER_KEYS if f"input_{key}" in line}
        try:
            return self.question(example_of(0, line, self._template))
        except PredictorError:
            return None

    def stands(self, line: Line, example: Example) -> bool:
        if is_failure(line) or not self._has_own_values(line, example):
            return False
        # With the same values and no others, it asks the same. A key may have left the input, though.
        others = by_plain_name({key: value for key, value in line.items() if key not in example.record})
        return PROMPT_KEYS.isdisjoint(others) or self.question_of(line) == self.question(example)

    def rewritten(self, line: Line, example: Example) -> bytes | None:
        if self._has_own_values(line, example):
            return None
        return encode_line(line | own_values(example.record, self._details))

    def _has_own_values(self, line: Line, example: Example) -> bool:
        """Keys that the user has added to an output line are left there."""
        values = own_values(example.record, self._details)
        return all(key in line and is_spelt_alike(line[key], value) for key, value in values.items())


class BatchLines:
    """OpenAI's. A line's id is a digest of its request, which is how it is matched."""

    key = "response"

    def line(self, example: Example, status: int, body: Mapping[str, Any]) -> bytes:
        digest, error = self.question(example), body.get("error")
        return encode_line(
            {
                "id": f"batch_req_{digest}",
                "custom_id": example.record["custom_id"],
                "response": {"status_code": status, "request_id": f"req_{digest}", "body": body},
                "error": error and {"code": error["type"], "message": error["message"]},
            }
        )

    def is_failure(self, line: Line) -> bool:
        return line.get("error") is not None

    def question(self, example: Example) -> str:
        return _digest([example.record.get(key) for key in ("custom_id", "url", "body")])[:32]

    def question_of(self, line: Line) -> str | None:
        return str(line.get("id")).removeprefix("batch_req_")

    def stands(self, line: Line, example: Example) -> bool:
        return not self.is_failure(line) and self.question_of(line) == self.question(example)

    def rewritten(self, line: Line, example: Example) -> None:
        return None


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
