"""An output that is named .csv or .tsv.

The answers go to NAME.jsonl, as to any output, and the table is made from those. So a run resumes whatever a
spreadsheet has done to the table.
"""

from __future__ import annotations

import contextlib
import csv
import io
import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from predictor.cli.console import say
from predictor.cli.finished import Finished, answer_lines
from predictor.cli.output_file import OutputFile, check_writable, move_to_backup, output_paths
from predictor.cli.resume import Record, record_path
from predictor.data.examples import Example
from predictor.data.reading import BINARY_TABLE_SUFFIXES
from predictor.errors import PredictorError
from predictor.files.json_values import json_pieces
from predictor.files.writing import Paths, refuse_shared_files, replace_file

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)*([eE][+-]?\d+)?%?")

logger = logging.getLogger("predictor")


def output_for(path: str, inputs: Paths, resume: bool) -> OutputFile:
    if Path(path).suffix.lower() in BINARY_TABLE_SUFFIXES:
        logger.warning("%s will hold JSON Lines; for a table, name it .csv", path)
    # A run that began as JSON Lines under such a name goes on so.
    if Path(path).suffix.lower() not in _DELIMITERS or (resume and os.path.exists(record_path(path))):
        return OutputFile(path, inputs, resume)
    return TableOutput(path, inputs, resume)


class TableOutput(OutputFile):
    def __init__(self, path: str, inputs: Paths, resume: bool) -> None:
        refuse_shared_files({}, inputs, {"output_file": path})
        if os.path.exists(path) and not os.path.isfile(path):
            raise PredictorError(f"--output_file {path} is not a file; name one")
        self._table = os.path.realpath(path) if os.path.islink(path) else path
        self._delimiter = _DELIMITERS[Path(path).suffix.lower()]
        super().__init__(f"{path}.jsonl", inputs, resume)
        self.name = path
        with self._reporting_failure():
            check_writable(self._table)

    @property
    def paths(self) -> Paths:
        return {**output_paths(self.path), "output_file's table": self._table}

    @contextlib.contextmanager
    def opened(self, record: Record | None, examples: Sequence[Example]) -> Iterator[Finished]:
        with self._reporting_failure():
            held = Path(self._table).read_bytes() if os.path.exists(self._table) else b""
            is_ours = not held or (self.resumes and self._content().startswith(held))
        with super().opened(record, examples) as finished:
            like = self._table
            if not is_ours:
                with self._reporting_failure():
                    like = move_to_backup(self._table)
                say(f"Moved the existing {self._table} to {like}")
            if os.path.exists(like):  # the lines hold all that the table does
                os.chmod(self.path, os.stat(like).st_mode)
            try:
                yield finished
            finally:
                with self._reporting_failure():
                    replace_file(Path(self._table), self._content(), like=self.path)

    def _content(self) -> bytes:
        columns = dict.fromkeys(key for line in answer_lines(self.path) for key in line)
        content = io.BytesIO()
        # Without the byte order mark, Excel reads it in the local code page.
        text = io.TextIOWrapper(content, "utf-8-sig", "backslashreplace", newline="")
        # All are quoted, or a spreadsheet that parts cells at another character would find formulas within.
        writer = csv.writer(text, delimiter=self._delimiter, quoting=csv.QUOTE_ALL)
        if columns:
            writer.writerow(map(_cell, columns))
        writer.writerows([_cell(line.get(key)) for key in columns] for line in answer_lines(self.path))
        text.flush()
        return content.getvalue()


def _cell(value: Any) -> str:
    """After an apostrophe, a spreadsheet takes a formula for text."""
    text = value if isinstance(value, str) else "" if value is None else "".join(json_pieces(value))
    text = text.replace("\0", "\\0")
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
