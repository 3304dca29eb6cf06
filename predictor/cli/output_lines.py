"""An output line: the user's own values, and beside them an answer."""

from __future__ import annotations

import dataclasses
import io
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from predictor.files.json_values import json_pieces

if TYPE_CHECKING:
    from predictor import Generation

_DETAIL_KEYS = frozenset({"token_ids", "logprobs", "stats"})
_ALWAYS_OURS = ("output", "output_reasoning", "output_tool_calls", "finish_reason")
ANSWER_KEYS = (*_ALWAYS_OURS, "error", *_DETAIL_KEYS)
_LINE_BREAKS = re.compile("[\x85\u2028\u2029]")  # JSON allows them in a string, but many readers end a line


def output_line(record: Mapping[str, Any], generation: Generation, details: bool) -> bytes:
    answer: dict[str, Any] = {"output": generation.text}
    if generation.reasoning:
        answer["output_reasoning"] = generation.reasoning
    if generation.tool_calls:
        answer["output_tool_calls"] = generation.message["tool_calls"]
    if generation.error is not None:
        answer["error"] = generation.error
    if details:
        answer |= {"token_ids": generation.token_ids, "logprobs": generation.logprobs}
    if details or generation.finish_reason != "stop":
        answer["finish_reason"] = generation.finish_reason
    if details:
        answer["stats"] = dataclasses.asdict(generation.stats)
    return encode_line(own_values(record, details, generation.error is not None) | answer)


def own_values(record: Mapping[str, Any], details: bool, has_failed: bool = False) -> dict[str, Any]:
    """The record's values. One that would be replaced, or be taken for the answer's, moves to input_KEY."""
    ours = set(_ALWAYS_OURS)
    if has_failed or "output" in record or is_failure(record):
        ours.add("error")
    if details or ("output" in record and record.keys() >= _DETAIL_KEYS):
        ours |= _DETAIL_KEYS
    if is_failure(record):  # fed back for another try, and none of these keys is the user's
        record = {key: value for key, value in record.items() if key not in ours or _is_users(record, key)}
    values = {}
    for key, value in record.items():
        name = key
        while key in ours and name in record:
            name = f"input_{name}"
        values[name] = value
    return values


def _is_users(failure: Mapping[str, Any], key: str) -> bool:
    return key in _DETAIL_KEYS and not failure.keys() >= _DETAIL_KEYS


def is_failure(line: Mapping[str, Any]) -> bool:
    """Whether a run wrote this line for a prompt that failed.

    Version 1 gave those no finish_reason, so they are known by the form of an error: a cause, then a mend.
    """
    error = line.get("error")
    if not isinstance(error, str) or line.get("output", "") != "":
        return False
    return line.get("finish_reason") == "error" or ("output" in line and "; " in error)


def encode_line(line: Mapping[str, Any]) -> bytes:
    content = io.BytesIO()
    for piece in json_pieces(line):
        if not piece.isascii():
            piece = _LINE_BREAKS.sub(lambda found: f"\\u{ord(found[0]):04x}", piece)
        # Half of a surrogate pair in the user's values has no UTF-8 form, and becomes its JSON escape again.
        content.write(piece.encode("utf-8", "backslashreplace"))
    content.write(b"\n")
    return content.getvalue()
