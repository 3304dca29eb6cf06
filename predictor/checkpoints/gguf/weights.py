"""A GGUF model's tensors under transformers' names, and in its layout."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from predictor.checkpoints.files import damaged
from predictor.checkpoints.gguf.config import ROPE_TENSORS
from predictor.checkpoints.gguf.file import FLOAT_KINDS, GgufFile
from predictor.checkpoints.gguf.naming import GgufNaming
from predictor.checkpoints.head_order import HeadOrder, rope_order
from predictor.errors import PredictorError

_VISION = ("v.", "mm.")
_WHOLE = slice(None)


class GgufWeights:
    """A TensorSource, but for what the naming's layout says is `moved`."""

    def __init__(self, file: GgufFile, naming: GgufNaming, config: Mapping[str, Any]) -> None:
        self._file, self._naming, self._head_dim = file, naming, config.get("head_dim", 0)
        self._places: dict[str, tuple[str, slice]] = {}  # the file's tensor, and the rows of it
        for stored in file.names:
            held = naming.tensors_in(stored, config)
            if not held and stored not in ROPE_TENSORS and not stored.startswith(_VISION):
                raise PredictorError(
                    f"{file.path} has the tensor {stored!r:.80}, which is not supported in a "
                    f"{naming.architecture} model; use a model without it"
                )
            for name, rows in held.items():
                if (other := self._places.setdefault(name, (stored, rows))[0]) != stored:
                    raise damaged(file.path, f"{other} and {stored} hold the same weight")
        for name in {file.kind(name): name for name in file.names}.values():
            file.read(name, 0, 1)  # a kind that cannot be decoded is refused before any loading

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def stored_name(self, name: str) -> str:
        return self._place(name)[0]

    def shape(self, name: str) -> tuple[int, ...]:
        stored, rows = self._place(name)
        count, *rest = self._file.shape(stored)
        return len(range(count)[rows]), *rest

    def dtype(self, name: str) -> str:
        kind = self._file.kind(self.stored_name(name))
        return FLOAT_KINDS[kind].name if kind in FLOAT_KINDS else kind

    def read(self, name: str, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        rows = self._rows(self._file.read, name, start, stop)
        for pattern, restore in self._naming.restores.items():
            if re.fullmatch(pattern, self.stored_name(name)):
                with np.errstate(all="ignore"):  # a damaged value reaches the logits
                    return restore(rows)
        return rows

    def read_blocks(self, name: str, start: int = 0, stop: int | None = None) -> NDArray[np.uint8]:
        return self._rows(self._file.read_blocks, name, start, stop)

    def fingerprint(self) -> str:
        return self._file.fingerprint()

    def _place(self, name: str) -> tuple[str, slice]:
        """The file reports one that is absent."""
        return self._places.get(name) or (self._naming.stored_as(name), _WHOLE)

    def _rows(
        self, read: Callable[[str, int, int | None], NDArray[Any]], name: str, start: int, stop: int | None
    ) -> NDArray[Any]:
        (stored, own), head = self._place(name), self._head_dim
        shape = self._file.shape(stored)
        count = math.prod(shape[:-1]) if len(shape) > 1 else shape[0]
        rows = range(count)[own][start:stop]
        if not self._naming.is_paired(stored):
            return read(stored, rows.start, rows.stop)
        order = HeadOrder(rope_order(head, head // 2, is_interleaved=True), count)
        return order.read(partial(read, stored), rows.start, rows.stop)
