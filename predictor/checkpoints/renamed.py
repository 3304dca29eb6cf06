"""A checkpoint's tensors under the names that a family's file reads, with each expert by itself."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from predictor.checkpoints.base import TensorSource
from predictor.checkpoints.naming import Naming
from predictor.errors import PredictorError

# [experts, outputs, inputs]. Where two modules are fused, each expert has the gate's rows first.
STACKED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up|gate|up|down)_proj(?:\.weight)?")
_MOST_EXPERTS = 2**10


class _View(NamedTuple):
    stored: str
    rows: range | None = None  # of a stack of experts


class RenamedTensors:
    """A TensorSource."""

    def __init__(self, source: TensorSource, naming: Naming) -> None:
        self._source = source
        self._views: dict[str, _View] = {}
        for stored in source:
            for name, view in _views_of(naming.rename(stored), stored, source.shape(stored)):
                if (other := self._views.setdefault(name, view)) is not view:
                    raise PredictorError(
                        f"the tensors {source.stored_name(other.stored)!r:.100} and "
                        f"{source.stored_name(stored)!r:.100} are the same weight; "
                        "remove the files of one of the two models"
                    )

    def __contains__(self, name: object) -> bool:
        return name in self._views

    def __iter__(self) -> Iterator[str]:
        return iter(self._views)

    def stored_name(self, name: str) -> str:
        return self._source.stored_name(self._view(name).stored)

    def shape(self, name: str) -> tuple[int, ...]:
        stored, rows = self._view(name)
        shape = self._source.shape(stored)
        return shape if rows is None else (len(rows), shape[-1])

    def dtype(self, name: str) -> str:
        return self._source.dtype(self._view(name).stored)

    def read(self, name: str, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        return self._source.read(*self._place(name, start, stop))

    def read_blocks(self, name: str, start: int = 0, stop: int | None = None) -> NDArray[np.uint8]:
        return self._source.read_blocks(*self._place(name, start, stop))

    def fingerprint(self) -> str:
        return self._source.fingerprint()

    def _view(self, name: str) -> _View:
        """The source reports one that is absent."""
        return self._views.get(name) or _View(name)

    def _place(self, name: str, start: int, stop: int | None) -> tuple[str, int, int | None]:
        stored, rows = self._view(name)
        return (
            (stored, start, stop) if rows is None else (stored, rows[start:stop].start, rows[start:stop].stop)
        )


def _views_of(name: str, stored: str, shape: tuple[int, ...]) -> Iterator[tuple[str, _View]]:
    stack = STACKED_EXPERTS.fullmatch(name)
    modules = stack[2].split("_") if stack else []
    if (
        not stack
        or len(shape) != 3
        or shape[0] > _MOST_EXPERTS
        or shape[1] % len(modules)
        or not math.prod(shape)
    ):
        yield name, _View(stored)
        return
    length = shape[1] // len(modules)
    for place in range(shape[0] * len(modules)):
        expert, module = divmod(place, len(modules))
        rows = range(place * length, (place + 1) * length)
        yield f"{stack[1]}.{expert}.{modules[module]}_proj.weight", _View(stored, rows)
