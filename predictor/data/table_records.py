"""The rows of CSV and TSV, as spreadsheets save them."""

import csv
import io
import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

from predictor.data.examples import SOURCE_KEYS
from predictor.data.template import key_for
from predictor.errors import PredictorError

MOST_TITLE_LINES = 20
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\uffff"  # which is no character
_ANNOUNCED = re.compile(r'"?sep=(.)"?\n')  # Excel's first line
_LONGEST_HEADER = 1 << 18
_QUOTING = "put quotes around a cell that has any, and double its own"

logger = logging.getLogger("predictor")


class _Line(NamedTuple):
    number: int
    delimiter: str
    names: list[str]
    is_padded: bool

    @property
    def width(self) -> int:
        return sum(bool(name.strip()) for name in self.names)


class TableRecords:
    """Yields each row by column. `line` is where the latest one began.

    The header is the first line that has all of `wanted`, or without any, a column for the prompt.
    """

    def __init__(self, text: str, wanted: Sequence[str]) -> None:
        self.line = 1
        self._text, self._wanted = text.rstrip("\x1a"), wanted
        if text.startswith("```"):  # it was pasted from Markdown, and its first line counts as a title
            self._text = self._text.rstrip().removesuffix("```")

    def __iter__(self) -> Iterator[dict[str, str]]:
        with _cells_of_any_size():
            first_line, delimiter, is_padded = self._find_header()
            (_, header), *rows = self._clear_rows(first_line, delimiter, is_padded)
        used = {place for _, cells in rows for place, cell in enumerate(cells) if cell}
        columns = [(place, name) for place, name in enumerate(header) if name.strip() or place in used]
        self.line = first_line
        for name, count in Counter(name for _, name in columns).most_common(1):
            if count > 1:
                raise PredictorError(f"{count} columns are named {name!r:.80}; give each a name of its own")
        for self.line, cells in rows:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise PredictorError(
                    f"this row has {len(cells)} cells, and the header {len(header)}; "
                    f"put quotes around a cell that holds {delimiter!r}"
                )
            yield {name: cells[place] if place < len(cells) else "" for place, name in columns}

    def _find_header(self) -> tuple[int, str, bool]:
        """Its line, the delimiter, and whether a space follows that. A title has fewer cells than it."""
        lines = list(self._first_lines())
        headers = [line for line in lines if self._is_header(line.names)]
        if headers and all(
            line.width < max(headers[0].width, 2) for line in lines[: lines.index(headers[0])]
        ):
            first = headers[0]
            if first.width == 1 and (wider := next((line for line in headers if line.width > 1), None)):
                self.line = first.number
                raise PredictorError(f"this or line {wider.number} may be the header; remove any title")
            if any(line.width for line in lines[: lines.index(first)]):
                logger.warning("the header is line %d, so the lines above it are passed over", first.number)
            return first.number, first.delimiter if first.names[1:] else _NO_DELIMITER, first.is_padded
        names = next((line.names for line in lines if line.width), [])
        found = f"the columns are {names!r:.200}"
        if self._wanted:
            lacking = next((name for name in self._wanted if not key_for(name, names)), "")
            raise PredictorError(f"prompt_template has {{{lacking:.80}}}, but {found}; name one of those")
        raise PredictorError(
            f"no column is named prompt or src, and {found}; name one so in the first row, or give "
            '--prompt_template "... {column} ..."'
        )

    def _first_lines(self) -> Iterator[_Line]:
        """Each is parted at the delimiter that makes it a header, or else that gives the most cells."""
        announced = _ANNOUNCED.match(self._text)
        starts = islice(re.finditer("^", self._text, re.MULTILINE), bool(announced), MOST_TITLE_LINES + 1)
        for number, start in enumerate(starts, 1 + bool(announced)):
            opening = self._text[start.start() : start.start() + _LONGEST_HEADER]
            unquoted = re.sub(r'"[^"]*"', "", opening).partition("\n")[0]
            splits = []
            for delimiter in announced[1] if announced else _DELIMITERS:
                names = next(csv.reader(io.StringIO(opening), delimiter=delimiter, skipinitialspace=True), [])
                splits.append(_Line(number, delimiter, names, f"{delimiter} " in unquoted))
            yield max(splits, key=lambda line: (self._is_header(line.names), len(line.names)))

    def _clear_rows(self, first_line: int, delimiter: str, is_padded: bool) -> list[tuple[int, list[str]]]:
        """Programs write TSV with no quoting at all. That reading counts if it gives every row all cells."""
        raw = self._rows(first_line, delimiter, is_padded, csv.QUOTE_NONE) if delimiter == "\t" else []
        raw = raw if len({len(cells) for _, cells in raw}) == 1 else []
        try:
            rows = self._rows(first_line, delimiter, is_padded, csv.QUOTE_MINIMAL)
        except csv.Error as error:
            if raw:
                return raw
            raise PredictorError(f"not valid CSV ({error}); {_QUOTING}") from None
        if len(raw) > len(rows):
            self.line = next((line for line, cells in rows if "\n" in "".join(cells)), first_line)
            raise PredictorError(f"a quote here may be text, or may open a cell of several lines; {_QUOTING}")
        return rows

    def _is_header(self, names: Sequence[str]) -> bool:
        if self._wanted:
            return all(key_for(name, names) is not None for name in self._wanted)
        return any(name.strip().lower() in SOURCE_KEYS for name in names)

    def _rows(
        self, first_line: int, delimiter: str, is_padded: bool, quoting: Any
    ) -> list[tuple[int, list[str]]]:
        lines = islice(io.StringIO(self._text), first_line - 1, None)
        reader = csv.reader(
            lines, delimiter=delimiter, skipinitialspace=is_padded, quoting=quoting, strict=True
        )
        rows, self.line = [], first_line
        for cells in reader:
            if any(cell.strip() for cell in cells):
                rows.append((self.line, cells))
            self.line = first_line + reader.line_num
        return rows


@contextmanager
def _cells_of_any_size() -> Iterator[None]:
    usual = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(usual)
