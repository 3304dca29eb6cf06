"""What lets `--resume` go on with an output file: a record of the run, and a reading of its lines."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from predictor.arguments import (
    DRAFT_SETTINGS,
    VERIFY_SETTINGS,
    GenerationSettings,
    PredictorArgument,
    request_settings,
)
from predictor.data_file import Example
from predictor.errors import PredictorError
from predictor.options.declaration import options_of

FORMAT, VERSION = "predictor-resume", 1
_MOST_RECORD_BYTES = 16 << 20  # the most stop strings, all escaped, take 12 MiB
_START_OVER = "leave out --resume to start over"


def record_path(output_path: str) -> str:
    return f"{output_path}.resume"


def run_identity(arguments: PredictorArgument, examples: Sequence[Example]) -> dict[str, object]:
    """What decides the output lines, as far as that is known before the model loads.

    The input counts by its records, so saving it again in another encoding or layout changes nothing.
    Users' records hold this digest, so the way it is made must never change.
    """
    settings = request_settings(arguments, {})
    # The predictor's own identity has the speculation settings, where they matter.
    names = options_of(GenerationSettings).keys() - {*DRAFT_SETTINGS, *VERIFY_SETTINGS, "cache_prompt"}
    digest = hashlib.sha256()
    for example in examples:
        digest.update(json.dumps(example.record, sort_keys=True).encode())
    return {
        "input": digest.hexdigest(),
        **{name: getattr(settings, name) for name in sorted(names)},
        "seed": arguments.seed,
        "output_details": arguments.output_details,
    }


def write_record(output_path: str, identity: Mapping[str, object]) -> None:
    with open(record_path(output_path), "w", encoding="utf-8") as file:
        json.dump({"format": FORMAT, "version": VERSION, "identity": identity}, file, indent=1)
        file.flush()
        os.fsync(file.fileno())  # no line may reach the disk before the record does


def refuse_changed_run(output_path: str, identity: Mapping[str, object]) -> None:
    """Compares the entries of `identity`, which may be only some of those recorded.

    A setting that is newer than the record had its default then, so a new one's default must keep the
    answers as they were.
    """
    defaults = {name: option.default for name, option in options_of(PredictorArgument).items()}
    recorded = _as_json(defaults) | _read_record(output_path)
    for name, value in _as_json(identity).items():
        if recorded.get(name) == value:
            continue
        change = f"{name} was {recorded.get(name)!r:.200} and is now {value!r:.200}"
        if name == "input":
            change = "the input in the data file has changed"
        raise PredictorError(f"cannot resume {output_path}: {change}; change it back, or {_START_OVER}")


def _as_json(values: Mapping[str, object]) -> dict[str, Any]:
    return dict(json.loads(json.dumps(values)))


def _read_record(output_path: str) -> dict[str, Any]:
    path = record_path(output_path)
    try:
        with open(path, "rb") as file:
            record = json.loads(file.read(_MOST_RECORD_BYTES))
        if record["format"] != FORMAT:
            fault = "is not one that predictor wrote"
        elif record["version"] != VERSION:
            fault = "is from another version of predictor"
        else:
            return dict(record["identity"])
    except OSError as error:
        fault = f"cannot be read ({error.strerror})"
    except (ValueError, KeyError, TypeError, RecursionError):
        fault = "is damaged"
    raise PredictorError(f"cannot resume {output_path}: its record {path} {fault}; {_START_OVER}")


@dataclass
class Finished:
    """The whole lines at the start of an output file."""

    lines: int = 0
    failed: int = 0
    size: int = 0  # in bytes; what follows is a torn line


def read_finished(output_path: str, examples: Sequence[Example]) -> Finished:
    finished = Finished()
    with open(output_path, "rb") as file:
        for number, line in enumerate(file, start=1):
            if not line.endswith(b"\n"):
                break
            if line.strip():
                answer = _parsed(line)
                if answer is None and not file.read(1):
                    break  # torn too, though an editor or a power cut has given it a line end
                record = examples[finished.lines].record if finished.lines < len(examples) else None
                if answer is None or record is None or answer.get("src") != record["src"]:
                    raise PredictorError(
                        f"cannot resume {output_path}: line {number} does not answer the next prompt; "
                        f"delete the lines from there on, or {_START_OVER}"
                    )
                finished.lines += 1
                finished.failed += answer.get("error") != record.get("error")
            finished.size += len(line)
    return finished


def _parsed(line: bytes) -> dict[str, Any] | None:
    try:
        answer = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return answer if isinstance(answer, dict) and "output" in answer else None
