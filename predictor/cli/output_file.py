"""Writes answers as JSON Lines, so that nothing finished or already there is ever lost."""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from predictor.cli.console import say
from predictor.cli.finished import Finished, read_finished
from predictor.cli.pending import InOrder, pending_path, write_pending
from predictor.cli.resume import Record, record_path, refuse_changed_run, write_record
from predictor.data.examples import Example
from predictor.errors import PredictorError
from predictor.files.writing import Paths, lock, open_like, refuse_shared_files, replace_file, write_all


def companions(path: str) -> tuple[str, str]:
    """The files beside an output that let it be resumed."""
    return record_path(path), pending_path(path)


def output_paths(path: str) -> Paths:
    names = ("output_file", "output_file's resume record", "output_file's pending lines")
    return {} if path == "-" else dict(zip(names, (path, *companions(path)), strict=True))


class OutputFile:
    """A place for output lines. Creating it checks the place, and only `opened` changes anything there.

    A stream ("-", a pipe, a device) is just written to: it has no backup, and cannot be resumed.
    """

    _file: io.FileIO
    _in_order: InOrder

    def __init__(self, path: str, inputs: Paths, resume: bool) -> None:
        refuse_shared_files({}, inputs, output_paths(path))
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
                check_writable(self.path)
        self._resume = resume
        self.name = self.path  # for the user to look at

    @property
    def paths(self) -> Paths:
        return output_paths(self.path)

    @property
    def resumes(self) -> bool:
        """Whether there is an earlier run to go on with."""
        return self._resume and self._has_content()

    def finished(self, examples: Sequence[Example], details: bool) -> Finished:
        """What `opened` will keep, unless the file changes first."""
        with self._reporting_failure():
            return read_finished(self.path, examples, details) if self.resumes else Finished()

    @contextlib.contextmanager
    def opened(self, record: Record | None, examples: Sequence[Example]) -> Iterator[Finished]:
        """Readies the file for writing, and gives what is in it. Without a record it can't be resumed."""
        with contextlib.ExitStack() as stack:
            with self._reporting_failure():
                finished = self._open(stack, record, examples)
                path = None if self.is_stream else self.path
                self._in_order = InOrder(self._file, path, finished.lines, finished.waiting)
            try:
                yield finished
            finally:
                with self._reporting_failure():
                    self._in_order.close()

    def write(self, content: bytes) -> None:
        with self._reporting_failure():
            write_all(self._file, content)

    def put(self, index: int, line: bytes) -> None:
        """Writes the line once all earlier ones are written. It outlives a kill as soon as this returns."""
        with self._reporting_failure():
            self._in_order.put(index, line)

    def _open(
        self, stack: contextlib.ExitStack, record: Record | None, examples: Sequence[Example]
    ) -> Finished:
        if self.is_stream:
            target = os.dup(sys.stdout.fileno()) if self._is_stdout else self.path
            self._file = stack.enter_context(io.FileIO(target, "a"))
            return Finished()
        os.makedirs(os.path.dirname(self.path) or ".", exist_ok=True)
        self._file = stack.enter_context(_locked(self.path))
        finished = Finished()
        if self.resumes and record is not None:
            refuse_changed_run(self.path, record.identity)
            finished = self.finished(examples, record.identity["output_details"])
            self._keep(finished)
            say(f"Resuming {self.path}: {finished.count} of {len(examples)} lines are finished")
        elif self._has_content():
            backup = move_to_backup(self.path)
            say(f"Moved the existing {self.path} to {backup}")
            self._file = stack.enter_context(_locked(self.path, like=backup))
        elif self._resume:
            say(f"Nothing to resume in {self.name}, so the run starts at the first line")
        if record is not None:
            write_record(self.path, record)
        return finished

    def _keep(self, finished: Finished) -> None:
        """Leaves the lines that stand, and makes the later ones pending. A kill at any point loses none."""
        if finished.unwanted:
            backup = _free_backup_name(self.path)
            replace_file(Path(backup), b"".join(finished.unwanted), like=self.path)
            say(f"Moved {len(finished.unwanted)} answer(s) whose prompts are gone to {backup}")
        write_pending(self.path, finished.others)
        self._file.truncate(finished.size)
        write_pending(self.path, list(finished.waiting.items()))

    def _has_content(self) -> bool:
        """Behind a slow first line, all that is finished is pending."""
        paths = (self.path, pending_path(self.path))
        return any(os.path.isfile(path) and os.path.getsize(path) for path in paths)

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


def check_writable(path: str) -> None:
    """Tries the folder, or its nearest ancestor that exists, and a file that is already there."""
    folder = os.path.dirname(os.path.abspath(path))
    while not os.path.lexists(folder):
        folder = os.path.dirname(folder)
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    for existing in (path, *companions(path)):
        with contextlib.suppress(FileNotFoundError):
            os.close(os.open(existing, os.O_WRONLY))


@contextlib.contextmanager
def _locked(path: str, like: str | None = None) -> Iterator[io.FileIO]:
    """Opens for appending. Two runs on one file would double or drop lines, so the second is refused."""
    with open_like(path, like) as file:
        lock(file.fileno(), f"another run is writing {path}; stop it, or wait for it")
        yield file


def _free_backup_name(path: str) -> str:
    names = (f"{path}.bak{number if number > 1 else ''}" for number in itertools.count(1))
    return next(name for name in names if not any(map(os.path.lexists, (name, pending_path(name)))))


def move_to_backup(path: str) -> str:
    """Never replaces an earlier backup. Its companions move along, so that the backup can be resumed."""
    backup = _free_backup_name(path)
    os.rename(path, backup)
    for old, new in zip(companions(path), companions(backup), strict=True):
        if os.path.exists(old):
            os.replace(old, new)
    return backup
