"""A record of each step, which goes to a file as JSON Lines or to the terminal in words."""

from __future__ import annotations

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
from typing import TYPE_CHECKING, BinaryIO

from tqdm import tqdm

from predictor.drafters.base import Step
from predictor.engine.job import Job
from predictor.engine.timing import Timing
from predictor.engine.trace_strategy import strategy_of
from predictor.engine.trace_words import WORST_RANK, Record, for_people, without_middle
from predictor.errors import PredictorError
from predictor.runtime.row import TOKEN, Query, Rows
from predictor.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from predictor.engine.strategies import Strategies

VERSION = 1
# In characters, of which JSON may spell one with 12. With these a line stays within the reader's limit.
LONGEST_PROMPT = 32768
LONGEST_REASON = 100


def _rounded(values: Sequence[float] | None) -> list[float | None] | None:
    return None if values is None else [round(value, 4) if math.isfinite(value) else None for value in values]


def _significant(value: float) -> float | None:
    return float(f"{value:.4g}") if math.isfinite(value) else None


def _rank(rows: Rows, index: int, token: int) -> int | None:
    """Among the raw logits, from 1. Longer lists in the step's own rows would show to its drafter."""
    best = rows[index].raw_top_tokens
    if token not in best:
        entries = rows.look_up(index, Query(top_count=WORST_RANK))  # the draw, the top, the raw top
        best = entries[1 + len(entries) // 2 :, TOKEN].tolist()
    return best.index(token) + 1 if token in best[:WORST_RANK] else None


def _judgements(job: Job, step: Step) -> Record:
    """What the target and the verifier made of each node."""
    rows, reasons = step.rows, job.account.reasons if job.account else {}
    nodes = [(parent + 1, token) for parent, token in zip(step.draft.parents, step.draft.tokens, strict=True)]
    return {
        "target_probs": [_significant(math.exp(rows[row].raw_logprob(token))) for row, token in nodes],
        "target_ranks": [_rank(rows, row, token) for row, token in nodes],
        "plain_probs": [_significant(rows[row].probability(token)) for row, token in nodes],
        "reasons": [reasons.get(node, "")[:LONGEST_REASON] or None for node in range(len(nodes))],
    }


class Tracer:
    """An engine's listener. docs/traces.md describes a record's fields."""

    def __init__(
        self, tokenizer: Tokenizer, path: str | None, is_verbose: bool, strategies: Strategies | None = None
    ) -> None:
        self._strategies = strategies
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
        if is_first := job not in self._serials:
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
            **_judgements(job, step),
            **(self._opening(job) if is_first else {}),
        }

    def _opening(self, job: Job) -> Record:
        """What only an answer's first step holds."""
        tokens, parts = job.request.tokens[: job.request.prompt_length], []
        for special, run in itertools.groupby(tokens, self._tokenizer.special_text):
            own = list(run)
            parts.append(special * len(own) if special else self._tokenizer.decode(own))
        return {
            "prompt": without_middle("".join(parts), LONGEST_PROMPT),
            "prompt_tokens": len(tokens),
            "strategy": self._strategies and strategy_of(job, self._strategies),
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
