"""Writes answers as JSON Lines, so that nothing finished or already there is ever lost."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import itertools
import json
import math
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from predictor.cli.console import say
from predictor.cli.resume import Finished, read_finished, record_path, refuse_changed_run, write_record
from predictor.data_file import Example
from predictor.errors import PredictorError
from predictor.files.writing import is_one_file

if TYPE_CHECKING:
    from predictor import Generation

DETAIL_KEYS = ("token_ids", "logprobs", "finish_reason", "stats")

# JSON allows these in a string, but many readers end a line at them.
_ESCAPED_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def output_line(example: Example, generation: Generation, details: bool) -> bytes:
    line = example.record | {"output": generation.text}
    if generation.error is not None:
        line["error"] = generation.error
    if details:
        line["token_ids"] = generation.token_ids
        line["logprobs"] = [value if math.isfinite(value) else None for value in generation.logprobs]
        line["finish_reason"] = generation.finish_reason
        line["stats"] = dataclasses.asdict(generation.stats)
    text = json.dumps(line, ensure_ascii=False).translate(_ESCAPED_LINE_BREAKS)
    # Half of a surrogate pair in the user's keys has no UTF-8 form, and becomes its JSON escape again.
    return text.encode("utf-8", "backslashreplace") + b"\n"


class OutputFile:
    """A place for output lines. Creating it checks the place, and only `opened` changes anything there.

    A stream ("-", a pipe, a device) is just written to: it has no backup, and cannot be resumed.
    """

    _file: io.FileIO

    def __init__(self, path: str, inputs: Sequence[str], resume: bool) -> None:
        for source in inputs:
            if is_one_file(source, path) or is_one_file(source, record_path(path)):
                raise PredictorError(f"the output would overwrite the input {source}; change --output_file")
        if os.path.isdir(path) or not os.path.basename(path):
            raise PredictorError(f"--output_file {path} is a folder; name a file in it")
        self._is_stdout = path in ("-", "/dev/stdout")
        self.is_stream = self._is_stdout or (os.path.exists(path) and not os.path.isfile(path))
        # A link must go on pointing at the output, so it is the file behind it that moves to the backup.
        self.path = os.path.realpath(path) if os.path.islink(path) and not self.is_stream else path
        if self.is_stream and resume:
            raise PredictorError(f"cannot resume {path}, which is not a file; change --output_file")
        if not self.is_stream:
            with self._reporting_failure():
                _check_writable(self.path)
        self._resume = resume

    def refuse_changed_run(self, identity: Mapping[str, object]) -> None:
        if self._resume and self._has_content():
            refuse_changed_run(self.path, identity)

    def finished_lines(self, examples: Sequence[Example]) -> int:
        """How many lines `opened` will keep, unless the file changes first."""
        with self._reporting_failure():
            return read_finished(self.path, examples).lines if self._resume and self._has_content() else 0

    @contextlib.contextmanager
    def opened(
        self, identity: Mapping[str, object] | None, examples: Sequence[Example]
    ) -> Iterator[Finished]:
        """Readies the file for `write`, and gives what is in it. Without an identity it can't be resumed."""
        with contextlib.ExitStack() as stack:
            with self._reporting_failure():
                finished = self._open(stack, identity, examples)
            yield finished

    def write(self, line: bytes) -> None:
        """Unbuffered, so that a line outlives a kill as soon as this returns."""
        with self._reporting_failure():
            while line:
                line = line[self._file.write(line) :]

    def _open(
        self, stack: contextlib.ExitStack, identity: Mapping[str, object] | None, examples: Sequence[Example]
    ) -> Finished:
        if self.is_stream:
            target = os.dup(sys.stdout.fileno()) if self._is_stdout else self.path
            self._file = stack.enter_context(io.FileIO(target, "a"))
            return Finished()
        os.makedirs(os.path.dirname(self.path) or ".", exist_ok=True)
        self._file = stack.enter_context(_locked(self.path))
        if self._has_content():
            if self._resume and identity is not None:
                refuse_changed_run(self.path, identity)
                finished = read_finished(self.path, examples)
                self._file.truncate(finished.size)
                say(f"Resuming {self.path}: {finished.lines} of {len(examples)} lines are finished")
                return finished
            say(f"Moved the existing {self.path} to {_move_to_backup(self.path)}")
            self._file = stack.enter_context(_locked(self.path))
        if identity is not None:
            write_record(self.path, identity)
        return Finished()

    def _has_content(self) -> bool:
        return os.path.isfile(self.path) and os.path.getsize(self.path) > 0

    @contextlib.contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            raise PredictorError(
                f"cannot write {error.filename or self.path}: {error.strerror}; "
                "mend that, or change --output_file"
            ) from None


def _check_writable(path: str) -> None:
    """Tries the folder, or its nearest ancestor that exists, and a file that is already there."""
    folder = os.path.dirname(os.path.abspath(path))
    while not os.path.lexists(folder):
        folder = os.path.dirname(folder)
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    for existing in (path, record_path(path)):
        with contextlib.suppress(FileNotFoundError):
            os.close(os.open(existing, os.O_WRONLY))


@contextlib.contextmanager
def _locked(path: str) -> Iterator[io.FileIO]:
    """Opens for appending. Two runs on one file would double or drop lines, so the second is refused."""
    with io.FileIO(path, "a") as file:
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise PredictorError(f"another run is writing {path}; stop it, or wait for it") from None
            except OSError:
                pass  # some network file systems have no locks
        yield file


def _move_to_backup(path: str) -> str:
    """Never replaces an earlier backup. The record moves along, so that the backup can be resumed."""
    names = (f"{path}.bak{number if number > 1 else ''}" for number in itertools.count(1))
    backup = next(name for name in names if not os.path.lexists(name))
    os.rename(path, backup)
    if os.path.exists(record_path(path)):
        os.replace(record_path(path), record_path(backup))
    return backup
