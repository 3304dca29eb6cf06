"""A GGUF model's tensors under transformers' names, and in its layout."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from predictor.checkpoints.gguf.config import ROPE_DIVISORS
from predictor.checkpoints.gguf.file import FLOAT_KINDS, GgufFile
from predictor.checkpoints.gguf.naming import GgufNaming
from predictor.errors import PredictorError


class GgufWeights:
    """A TensorSource."""

    def __init__(self, file: GgufFile, naming: GgufNaming, head_dim: int) -> None:
        self._file, self._naming, self._head_dim = file, naming, head_dim
        self._names: list[str] = []
        for name in file.names:
            stored, _, part = name.rpartition(".")
            if module := naming.module_of(stored):
                self._names.append(f"{module}.{part}")
            elif name != ROPE_DIVISORS:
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
        return self._rows(self._file.read, name, start, stop)

    def read_blocks(self, name: str, start: int = 0, stop: int | None = None) -> NDArray[np.uint8]:
        return self._rows(self._file.read_blocks, name, start, stop)

    def fingerprint(self) -> str:
        return self._file.fingerprint()

    def _rows(
        self, read: Callable[[str, int, int | None], NDArray[Any]], name: str, start: int, stop: int | None
    ) -> NDArray[Any]:
        stored, head = self.stored_name(name), self._head_dim
        rows = range(self._file.shape(stored)[0])[start:stop]
        if not self._naming.is_paired(stored.rpartition(".")[0]) or not rows:
            return read(stored, start, stop)
        first = rows.start - rows.start % head
        whole_heads = read(stored, first, rows.stop + -rows.stop % head)
        order = np.arange(len(whole_heads)).reshape(-1, head // 2, 2).transpose(0, 2, 1).ravel()
        return whole_heads[order[rows.start - first : rows.stop - first]]
