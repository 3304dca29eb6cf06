"""Streams a checkpoint's tensors into packed matrices, a few megabytes at a time."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from predictor.checkpoints.base import TensorSource
from predictor.errors import PredictorError
from predictor.graph.weights import Joined
from predictor.model_loader import storage
from predictor.ops import blocks
from predictor.ops.interface import Ops
from predictor.ops.operands import PANEL, Matrix, MatrixShape, round_up

SLAB_WEIGHTS = 8 << 20  # several huge pages, so that threads fault in different ones


class Part(NamedTuple):
    """A stored tensor."""

    tensors: TensorSource
    name: str

    @property
    def kind(self) -> str:
        return self.tensors.dtype(self.name)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensors.shape(self.name)

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        """A matrix of one row may be stored as a vector, and a vector as a matrix."""
        return (
            self.tensors.read(self.name, start, stop)
            if len(self.shape) > 1
            else self.tensors.read(self.name)[None]
        )


class StoredMatrix(NamedTuple):
    """A matrix to be loaded."""

    joined: Joined
    parts: dict[str, Part]  # by module
    format: str

    @property
    def shape(self) -> MatrixShape:
        return MatrixShape(self.format, self.joined.outputs, self.joined.inputs)

    @property
    def as_blocks(self) -> bool:
        return storage.keeps_blocks([part.kind for part in self.parts.values()], self.format)

    def slabs(self) -> Iterator[tuple[NDArray[Any], int]]:
        """Runs of its rows, each with the number of its first."""
        read = self._read_blocks if self.as_blocks else self._read_floats
        step = round_up(max(SLAB_WEIGHTS // self.joined.inputs, 1), PANEL)
        stride = self.joined.outputs // self.joined.experts
        for expert, own in enumerate(self.joined.each()):
            for start in range(0, own.outputs, step):
                yield own.rows(read, start, start + step), expert * stride + start

    def _read_floats(self, module: str, start: int, stop: int) -> NDArray[Any]:
        return self.parts[module].read(start, stop)

    def _read_blocks(self, module: str, start: int, stop: int) -> NDArray[np.uint8]:
        part = self.parts[module]
        rows = part.tensors.read_blocks(part.name, start, stop)
        return (
            rows
            if storage.own_format(part.kind) == self.format
            else blocks.widen(rows, part.kind, self.format)
        )


def check_memory(name: str, shapes: Sequence[MatrixShape], ops: Ops) -> None:
    needed, free = sum(map(ops.matrix_bytes, shapes)), ops.free_memory()
    if needed > free:
        raise PredictorError(
            f"{name} needs {needed / 1e9:.2f} GB for its weights, but {free / 1e9:.2f} GB "
            "is free; use a smaller model, or quant_type weight_only_int8 or weight_only_int4"
        )


def load_matrices(sources: Sequence[StoredMatrix], ops: Ops) -> list[Matrix]:
    matrices = ops.new_matrices([source.shape for source in sources])
    slabs = (
        (ops.pack_blocks if source.as_blocks else ops.pack, matrix, *slab)
        for source, matrix in zip(sources, matrices, strict=True)
        for slab in source.slabs()
    )
    with ThreadPoolExecutor(1) as reader:  # reads the next slab while this one is packed
        reading = reader.submit(next, slabs, None)
        while slab := reading.result():
            reading = reader.submit(next, slabs, None)
            pack, matrix, rows, start = slab
            pack(matrix, rows, start)
    return matrices
