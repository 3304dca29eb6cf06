"""An array that stays in its file until a part of it is asked for."""

import math
from dataclasses import dataclass
from io import RawIOBase
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from predictor.errors import PredictorError

_STRIPE = 64  # columns that are transposed together, few enough to stay in the CPU's cache

# A range of offsets in the file, or the bytes themselves as Latin-1 text, which is how old pickles hold them.
Piece = range | str


@dataclass(frozen=True)
class StoredArray:
    """Read, not mapped: mapped pages would count as resident memory."""

    file: Path
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    pieces: tuple[Piece, ...]
    column_major: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def transposed(self) -> "StoredArray":
        return StoredArray(self.file, self.shape[::-1], self.dtype, self.pieces, not self.column_major)

    def as_matrix(self) -> "StoredArray":
        """With all axes but the last as one, if it has more than two."""
        if len(self.shape) <= 2 or self.column_major:
            return self
        return StoredArray(self.file, (math.prod(self.shape[:-1]), self.shape[-1]), self.dtype, self.pieces)

    def as_bytes(self) -> "StoredArray":
        """In stored order."""
        return StoredArray(self.file, (self.nbytes,), np.dtype(np.uint8), self.pieces)

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        """Rows start:stop of axis 0, as a C-contiguous copy."""
        if not self.shape:
            return self._read_runs(range(1), 1).reshape(())
        start, stop, _ = slice(start, stop).indices(self.shape[0])
        rows, width = max(stop - start, 0), math.prod(self.shape[1:])
        if not rows or not width:
            return np.empty((rows, *self.shape[1:]), self.dtype)
        if not self.column_major:
            return self._read_runs([start * width], rows * width).reshape(rows, *self.shape[1:])
        if rows == self.shape[0]:
            columns = self._read_runs([0], rows * width)
        else:
            columns = self._read_runs(range(start, width * self.shape[0], self.shape[0]), rows)
        columns = columns.reshape(*self.shape[:0:-1], rows)
        result = np.empty(columns.shape[::-1], self.dtype)
        for first in range(0, len(columns), _STRIPE):
            result[..., first : first + _STRIPE] = columns[first : first + _STRIPE].T
        return result

    def _read_runs(self, starts: range | list[int], length: int) -> NDArray[Any]:
        """[runs, length] elements, in stored order."""
        size = self.dtype.itemsize
        runs = np.empty((len(starts), length * size), np.uint8)
        try:
            with self.file.open("rb", buffering=0) as file:
                for start, run in zip(starts, runs, strict=True):
                    self._fill(run.data, start * size, file)
        except OSError as error:
            raise PredictorError(f"cannot read {self.file}: {error.strerror}; check its disk") from error
        return runs.view(self.dtype)

    def _fill(self, target: memoryview, offset: int, file: RawIOBase) -> None:
        for piece in self.pieces:
            part = piece[offset : offset + len(target)]
            offset = max(offset - len(piece), 0)
            filled, target = target[: len(part)], target[len(part) :]
            if isinstance(part, str):
                filled[:] = part.encode("latin-1")
                continue
            file.seek(part.start)
            while filled:  # one call reads 2 GiB at most
                count = file.readinto(filled)
                if not count:
                    raise PredictorError(f"{self.file} was cut short while it was read; download it again")
                filled = filled[count:]
