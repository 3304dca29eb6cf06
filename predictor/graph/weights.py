"""Descriptions of weights, by their names in transformers. Nothing here reads a file."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from predictor.ops.operands import GATE_RUN, round_up


class Joined(NamedTuple):
    """The modules behind one matrix, with their row counts: stacked, or interleaved for SwiGLU."""

    modules: dict[str, int]
    is_swiglu: bool = False
    inputs: int = 0  # the graph fills it in

    @property
    def name(self) -> str:
        return " + ".join(self.modules)

    @property
    def outputs(self) -> int:
        return sum(round_up(count, GATE_RUN) if self.is_swiglu else count for count in self.modules.values())

    def rows(self, read: Callable[[str, int, int], NDArray[Any]], start: int, stop: int) -> NDArray[Any]:
        """Rows start:stop of the matrix, from a function that reads a range of one module's rows."""
        pieces, first = [], 0
        for module, count in self.modules.items():
            low, high = (start // 2, stop // 2) if self.is_swiglu else (max(start - first, 0), stop - first)
            if low < min(high, count):
                pieces.append(read(module, low, min(high, count)))
            first += count
        if len({piece.dtype for piece in pieces}) > 1:
            pieces = [piece.astype(np.float32) for piece in pieces]
        if not self.is_swiglu:
            return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
        if missing := -len(pieces[0]) % GATE_RUN:
            pieces = [np.pad(piece, ((0, missing), (0, 0))) for piece in pieces]
        width = pieces[0].shape[1]
        runs = [piece.reshape(-1, GATE_RUN * width) for piece in pieces]
        return np.concatenate(runs, axis=1).reshape(-1, width)


class Vector(NamedTuple):
    """Stored tensors of one axis, by name and length, end to end and times a scale."""

    lengths: Mapping[str, int]
    scale: float = 1.0


class Constant(NamedTuple):
    """A vector that no file holds."""

    values: tuple[float, ...]


class NormWeight(NamedTuple):
    name: str | None  # of its tensor; None for all ones
    epsilon: float


@dataclass(frozen=True)
class Weights:
    """A module of the checkpoint. `w["model.layers.0"]["mlp"]` is one further down."""

    name: str = ""
    layer: int = 0  # the number of the layer that it lies in

    def __getitem__(self, name: str) -> "Weights":
        return Weights(f"{self.name}.{name}" if self.name else name, self.layer)

    def layers(self, count: int) -> Iterator["Weights"]:
        """The modules 0, 1, 2 and so on below this one."""
        return (Weights(self[str(number)].name, number) for number in range(count))

    def matrix(self, outputs: int) -> Joined:
        """This module's `weight`, [outputs, inputs]."""
        return Joined({self.name: outputs})

    def stacked(self, **outputs: int) -> Joined:
        """Modules below this one that read the same input, as one matrix. Their results lie side by side."""
        return Joined({self[name].name: count for name, count in outputs.items()})

    def swiglu(self, gate: str, up: str, outputs: int) -> Joined:
        """Two modules below this one, as one matrix whose result is silu(gate(x)) * up(x)."""
        return Joined({self[gate].name: outputs, self[up].name: outputs}, is_swiglu=True)

    def rms_norm(self, epsilon: float) -> NormWeight:
        """RMSNorm with this module's `weight`."""
        return NormWeight(self["weight"].name, epsilon)

    def vector(self, length: int) -> Vector:
        """The tensor of this very name."""
        return Vector({self.name: length})
