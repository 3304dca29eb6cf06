"""A GGUF model's tensors under transformers' names, and in its layout."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from predictor.checkpoints.gguf.config import ROPE_TENSORS
from predictor.checkpoints.gguf.file import FLOAT_KINDS, GgufFile
from predictor.checkpoints.gguf.naming import GgufNaming
from predictor.checkpoints.head_order import HeadOrder, rope_order
from predictor.errors import PredictorError

_VISION = ("v.", "mm.")


class GgufWeights:
    """A TensorSource."""

    def __init__(self, file: GgufFile, naming: GgufNaming, head_dim: int) -> None:
        self._file, self._naming, self._head_dim = file, naming, head_dim
        self._names: list[str] = []
        for name in file.names:
            stored, _, part = name.rpartition(".")
            if module := naming.module_of(stored):
                self._names.append(f"{module}.{part}")
            elif name not in ROPE_TENSORS and not name.startswith(_VISION):
                raise PredictorError(
                    f"{file.path} has the tensor {name!r:.80}, which is not supported in a "
                    f"{naming.architecture} model; use a model without it"
                )
        for name in {file.kind(name): name for name in file.names}.values():
            file.read(name, 0, 1)  # a kind that cannot be decoded is refused before any loading

    def __contains__(self, name: object) -> bool:
        return self.stored_name(str(name)) in self._file

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def stored_name(self, name: str) -> str:
        module, _, part = name.rpartition(".")
        return f"{self._naming.stored_as(module) or module}.{part}"

    def shape(self, name: str) -> tuple[int, ...]:
        return self._file.shape(self.stored_name(name))

    def dtype(self, name: str) -> str:
        kind = self._file.kind(self.stored_name(name))
        return FLOAT_KINDS[kind].name if kind in FLOAT_KINDS else kind

    def read(self, name: str, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        rows = self._rows(self._file.read, name, start, stop)
        return rows - 1 if self._naming.adds_one_to_norms and name.endswith("norm.weight") else rows

    def read_blocks(self, name: str, start: int = 0, stop: int | None = None) -> NDArray[np.uint8]:
        return self._rows(self._file.read_blocks, name, start, stop)

    def fingerprint(self) -> str:
        return self._file.fingerprint()

    def _rows(
        self, read: Callable[[str, int, int | None], NDArray[Any]], name: str, start: int, stop: int | None
    ) -> NDArray[Any]:
        stored, head = self.stored_name(name), self._head_dim
        if not self._naming.is_paired(stored.rpartition(".")[0]):
            return read(stored, start, stop)
        count = self._file.shape(stored)[0]
        order, rows = (
            HeadOrder(rope_order(head, head // 2, is_interleaved=True), count),
            range(count)[start:stop],
        )
        return order.read(partial(read, stored), rows.start, rows.stop)
