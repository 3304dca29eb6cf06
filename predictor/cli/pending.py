"""Finished lines that wait for an earlier one. NAME.pending holds them too, so that they outlive a kill.

Each entry there is an index, a space and an output line. It may stay on after the line has been written.
"""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from predictor.files.writing import open_like, replace_file, write_all

_SPARE_ENTRIES = 1024


def pending_path(output_path: str) -> str:
    return f"{output_path}.pending"


def read_pending(output_path: str) -> Iterator[tuple[int, bytes]]:
    """Without the entries that a kill or a power cut has torn."""
    with contextlib.suppress(FileNotFoundError), open(pending_path(output_path), "rb") as file:
        for entry in file:
            index, _, line = entry.partition(b" ")
            if index.isdigit() and len(index) < 19 and line.endswith(b"\n"):
                yield int(index), line


def write_pending(output_path: str, entries: list[tuple[int, bytes]]) -> None:
    path = Path(pending_path(output_path))
    if entries:
        replace_file(path, b"".join(b"%d %b" % entry for entry in entries), like=output_path)
    else:
        path.unlink(missing_ok=True)


class InOrder:
    """Writes lines in the order of their indices. A stream has no `path`, and its lines wait in memory."""

    def __init__(self, output: io.FileIO, path: str | None, first: int, waiting: Mapping[int, bytes]) -> None:
        self._output, self._path, self._next, self._waiting = output, path, first, dict(waiting)
        self._entries = len(waiting)
        self._file: io.FileIO | None = None
        self._write_due()

    def put(self, index: int, line: bytes) -> None:
        self._waiting[index] = line
        if index == self._next:
            self._write_due()
        elif self._path is not None:
            self._file = self._file or open_like(pending_path(self._path), self._path)
            self._entries += 1
            write_all(self._file, b"%d %b" % (index, line))

    def close(self) -> None:
        if self._waiting:
            self._close_file()
        else:
            self._drop_written_entries()

    def _write_due(self) -> None:
        while self._next in self._waiting:
            write_all(self._output, self._waiting[self._next])
            del self._waiting[self._next]
            self._next += 1
        if self._entries > 2 * len(self._waiting) + _SPARE_ENTRIES:
            self._drop_written_entries()

    def _drop_written_entries(self) -> None:
        self._close_file()
        if self._path is not None and self._entries:
            os.fsync(self._output.fileno())  # each line must be on the disk in one of the two files
            write_pending(self._path, list(self._waiting.items()))
            self._entries = len(self._waiting)

    def _close_file(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None
