"""Streams a checkpoint's tensors into packed matrices, a few megabytes at a time."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from predictor.checkpoints.base import TensorSource
from predictor.errors import PredictorError
from predictor.models import blocks, storage
from predictor.ops.interface import GATE_RUN, PANEL, Matrix, MatrixShape, Ops, round_up

SLAB_WEIGHTS = 2 << 20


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


class Joined(NamedTuple):
    """The modules behind one matrix, with their row counts: stacked, or interleaved if gated."""

    modules: dict[str, int]
    inputs: int
    gated: bool = False

    @property
    def outputs(self) -> int:
        return sum(round_up(count, GATE_RUN) if self.gated else count for count in self.modules.values())

    def rows(self, read: Callable[[str, int, int], NDArray[Any]], start: int, stop: int) -> NDArray[Any]:
        """Rows start:stop of the matrix, from a function that reads a range of one module's rows."""
        pieces, first = [], 0
        for module, count in self.modules.items():
            low, high = (start // 2, stop // 2) if self.gated else (max(start - first, 0), stop - first)
            if low < min(high, count):
                pieces.append(read(module, low, min(high, count)))
            first += count
        if len({piece.dtype for piece in pieces}) > 1:
            pieces = [piece.astype(np.float32) for piece in pieces]
        if not self.gated:
            return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
        if missing := -len(pieces[0]) % GATE_RUN:
            pieces = [np.pad(piece, ((0, missing), (0, 0))) for piece in pieces]
        width = pieces[0].shape[1]
        runs = [piece.reshape(-1, GATE_RUN * width) for piece in pieces]
        return np.concatenate(runs, axis=1).reshape(-1, width)


class Source(NamedTuple):
    """A matrix to be loaded."""

    joined: Joined
    parts: dict[str, Part]  # by module
    format: str

    @property
    def shape(self) -> MatrixShape:
        return MatrixShape(self.format, self.joined.outputs, self.joined.inputs)

    def fill(self, matrix: Matrix, ops: Ops) -> None:
        as_blocks = storage.keeps_blocks([part.kind for part in self.parts.values()], self.format)
        pack, read = (ops.pack_blocks, self._read_blocks) if as_blocks else (ops.pack, self._read_floats)
        step = round_up(max(SLAB_WEIGHTS // matrix.inputs, 1), PANEL)
        for start in range(0, matrix.outputs, step):
            pack(matrix, self.joined.rows(read, start, start + step), start)

    def _read_floats(self, module: str, start: int, stop: int) -> NDArray[Any]:
        tensors, name = self.parts[module]
        return tensors.read(name, start, stop)

    def _read_blocks(self, module: str, start: int, stop: int) -> NDArray[np.uint8]:
        part = self.parts[module]
        if not storage.fits(part.kind, self.format):
            return blocks.round_to_int8(self._read_floats(module, start, stop))
        return blocks.widen(part.tensors.read_blocks(part.name, start, stop), part.kind, self.format)


def check_memory(name: str, shapes: Sequence[MatrixShape], ops: Ops) -> None:
    needed, free = sum(map(ops.matrix_bytes, shapes)), ops.free_memory()
    if needed > free:
        raise PredictorError(
            f"{name} needs {needed / 1e9:.2f} GB for its weights, but {free / 1e9:.2f} GB "
            "is free; use a smaller model, or quant_type weight_only_int8 or weight_only_int4"
        )


def load_matrices(sources: Sequence[Source], ops: Ops) -> list[Matrix]:
    matrices = ops.new_matrices([source.shape for source in sources])
    for source, matrix in zip(sources, matrices, strict=True):
        source.fill(matrix, ops)
    return matrices
