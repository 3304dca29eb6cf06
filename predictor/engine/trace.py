"""A record of each step, as JSON Lines for programs and as text for people."""

import codecs
import itertools
import json
import logging
import math
import os
import secrets
import sys
import time
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

from tqdm import tqdm

from predictor.drafters.base import Step
from predictor.engine.job import Job
from predictor.engine.timing import Timing
from predictor.errors import PredictorError
from predictor.text.tokenizer import Tokenizer

VERSION = 1
Record = dict[str, Any]


def _rounded(values: Sequence[float] | None) -> list[float | None] | None:
    return None if values is None else [round(value, 4) if math.isfinite(value) else None for value in values]


class Tracer:
    """An engine's listener. docs/traces.md describes a record's fields."""

    def __init__(self, tokenizer: Tokenizer, path: str | None, is_verbose: bool) -> None:
        self._tokenizer = tokenizer
        self._names = tokenizer.vocabulary()
        self._is_verbose = is_verbose
        self._started = time.perf_counter()
        self._run = secrets.token_hex(4)
        # Every call of a predictor counts its requests from 0, and calls may overlap.
        self._serials: weakref.WeakKeyDictionary[Job, int] = weakref.WeakKeyDictionary()
        self._next_serial = itertools.count()
        self._file = None if path is None else _open_trace(path)
        if self._file:
            weakref.finalize(self, self._file.close)

    def __call__(self, job: Job, step: Step, timing: Timing) -> None:
        record = self.record(job, step, timing)
        if self._file:
            line = json.dumps(record).encode() + b"\n"  # ASCII, so that a torn line still decodes
            try:
                while line:
                    line = line[self._file.write(line) :]
            except OSError as error:  # the answers matter more than their trace
                logging.getLogger("predictor").warning("the trace ends here: %s", error.strerror)
                self._file = None
        if self._is_verbose:
            tqdm.write(for_people(record), file=sys.stderr)  # above any progress bar

    def record(self, job: Job, step: Step, timing: Timing) -> Record:
        draft, has_bonus = step.draft, len(step.tokens) > len(step.path)
        if job not in self._serials:
            self._serials[job] = next(self._next_serial)
        return {
            "version": VERSION,
            "request": job.index,
            "run": self._run,
            "answer": self._serials[job],
            "step": job.stats.steps - 1,
            "position": job.request.output_length - len(step.tokens),
            "draft": list(draft.tokens),
            "draft_text": [self._spelling(token) for token in draft.tokens],
            "parents": list(draft.parents),
            "sources": None if draft.sources is None else list(map(str, draft.sources)),
            "confidences": _rounded(draft.confidences),
            "margins": _rounded(draft.margins),
            "accepted": len(step.path),
            "path": list(step.path),
            "closing_token": step.tokens[-1] if has_bonus else None,
            "accepted_text": "".join(piece for piece in job.new_pieces if piece.drafted),
            "closing_text": "".join(piece for piece in job.new_pieces if not piece.drafted),
            "finish_reason": job.result and job.result.finish_reason,
            "time_s": round(time.perf_counter() - self._started, 6),
            "step_s": round(timing.seconds, 6),
            "drafting_s": round(timing.drafting_seconds, 6),
        }

    def _spelling(self, token: int) -> str:
        """A special token has no text, so it goes by its name. Padding has neither."""
        return self._tokenizer.decode([token]) or "".join(self._names[token : token + 1])


def _open_trace(path: str) -> BinaryIO:
    """An earlier trace is added to, and any other file is left alone."""
    if path == "-":
        raise PredictorError("trace takes a path; name a file, or /dev/stdout")
    location = Path(path).expanduser()
    try:
        if location.is_file() and location.stat().st_size:
            with location.open("r+b") as earlier:
                beginning = earlier.read(64).removeprefix(codecs.BOM_UTF8)
                if not beginning.startswith(b'{"version": %d, "request": ' % VERSION):
                    raise PredictorError(
                        f"{path} exists and is not a trace of version {VERSION}; give trace another file"
                    )
                earlier.seek(-1, os.SEEK_END)
                if earlier.read() != b"\n":  # a killed run's last line
                    earlier.write(b"\n")
        return location.open("ab", buffering=0)
    except OSError as error:
        raise PredictorError(f"cannot write the trace {path}: {error.strerror}; check the path") from error


def for_people(record: Record) -> str:
    """One line. Accepted nodes are in brackets, and text is quoted, so it can't act on a terminal."""
    nodes = []
    for node, text in enumerate(record["draft_text"]):
        notes = [repr(record["sources"][node])[1:-1]] if record["sources"] else []
        if record["margins"] and record["margins"][node] is not None:
            notes.append(f"margin {record['margins'][node]:.1f}")
        if record["parents"][node] != node - 1:
            notes.append(f"after node {record['parents'][node]}")
        shown = f"[{text!r}]" if node in record["path"] else repr(text)
        nodes.append(f"{shown} ({', '.join(notes)})" if notes else shown)
    return (
        f"request {record['request']} step {record['step']} at {record['position']}, "
        f"{record['step_s'] * 1000:.1f} ms: accepted {record['accepted']} of {len(nodes)}, "
        f"closed with {record['closing_text']!r}{'; draft: ' if nodes else ''}{' '.join(nodes)}"
    )
