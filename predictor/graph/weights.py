"""Descriptions of weights, by their names in transformers. Nothing here reads a file."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from predictor.checkpoints.head_order import HeadOrder
from predictor.ops.operands import EXPERT_RUN, GATE_RUN, round_up
from predictor.ops.program import GELU, SILU


class Joined(NamedTuple):
    """The modules behind one matrix, with their row counts: stacked, or interleaved for a gate.

    A gated one is two modules, or one whose first half is the gate. Experts have as many modules each.
    """

    modules: dict[str, int]
    gate: int | None = None
    inputs: int = 0  # the graph fills it in, and the next
    orders: Mapping[str, HeadOrder] = {}
    experts: int = 1
    keeps_type: bool = False  # whatever the user asks for: it is small, and its errors cost much
    input_order: tuple[int, ...] = ()  # for each column, the modules' input that it takes, if they are moved

    @property
    def name(self) -> str:
        if self.experts > 1:
            return f"{next(self.each()).name} and the other experts"
        return " + ".join(self.modules)

    @property
    def width(self) -> int:
        """Of the result."""
        return sum(self.modules.values()) // self.experts // (1 if self.gate is None else 2)

    @property
    def outputs(self) -> int:
        own = self.width if self.gate is None else 2 * round_up(self.width, GATE_RUN)
        return self.experts * round_up(own, EXPERT_RUN) if self.experts > 1 else own

    def each(self) -> Iterator["Joined"]:
        """Each expert's matrix, or just this one."""
        modules, count = list(self.modules.items()), len(self.modules) // self.experts
        for first in range(0, len(modules), count):
            yield self._replace(modules=dict(modules[first : first + count]), experts=1)

    def in_input_order(self, rows: NDArray[Any]) -> NDArray[Any]:
        """[rows, the modules' inputs], with its columns as this matrix has them."""
        return rows.take(self.input_order, 1) if self.input_order else rows

    def rows(self, read: Callable[[str, int, int], NDArray[Any]], start: int, stop: int) -> NDArray[Any]:
        """Rows start:stop of one expert's matrix, from a function that reads a range of one module's rows."""
        if self.gate is None:
            return self._stacked(read, start, stop)
        width = self.width
        pieces = [
            self._stacked(read, first + start // 2, first + min(stop // 2, width)) for first in (0, width)
        ]
        if missing := -len(pieces[0]) % GATE_RUN:
            pieces = [np.pad(piece, ((0, missing), (0, 0))) for piece in pieces]
        length = pieces[0].shape[1]
        return _concatenate([piece.reshape(-1, GATE_RUN * length) for piece in pieces], 1).reshape(-1, length)

    def _stacked(self, read: Callable[[str, int, int], NDArray[Any]], start: int, stop: int) -> NDArray[Any]:
        pieces, first = [], 0
        for module, count in self.modules.items():
            if (low := max(start - first, 0)) < (high := min(stop - first, count)):
                order = self.orders.get(module)
                pieces.append(
                    order.read(partial(read, module), low, high) if order else read(module, low, high)
                )
            first += count
        return _concatenate(pieces, 0)


def _concatenate(pieces: list[NDArray[Any]], axis: int) -> NDArray[Any]:
    if len({piece.dtype for piece in pieces}) > 1:
        pieces = [piece.astype(np.float32) for piece in pieces]
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis)


class Vector(NamedTuple):
    """Stored tensors, by name and length, end to end. Then `(x + plus) * times`."""

    lengths: Mapping[str, int]
    plus: float = 0.0
    times: float = 1.0
    orders: Mapping[str, HeadOrder] = {}
    is_logarithm: bool = False  # x is the exponential of what is stored
    repeats: int = 1  # of the whole
    columns: int = 0  # of a tensor that is stored with two axes

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {
            name: (length // self.columns, self.columns) if self.columns else (length,)
            for name, length in self.lengths.items()
        }

    def values(self, read: Callable[[str], NDArray[Any]]) -> NDArray[np.float32]:
        pieces = []
        for name in self.lengths:
            stored, order = read(name).astype(np.float32).ravel(), self.orders.get(name)
            pieces.append(order.read(partial(_cut, stored), 0, len(stored)) if order else stored)
        x = np.concatenate(pieces * self.repeats)
        with np.errstate(over="ignore"):  # a damaged value reaches the logits
            x = np.exp(x, dtype=np.float64).astype(np.float32) if self.is_logarithm else x
        return (x + np.float32(self.plus)) * np.float32(self.times)


def _cut(values: NDArray[Any], start: int, stop: int) -> NDArray[Any]:
    return values[start:stop]


class Constant(NamedTuple):
    """A vector that no file holds."""

    values: tuple[float, ...]


class NormWeight(NamedTuple):
    name: str | None  # of its tensor; None for all ones
    epsilon: float
    plus: float = 0.0
    times: float = 1.0
    bias: str | None = None  # a LayerNorm's
    repeats: int = 1  # of the tensor in a row, where several heads share it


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

    def matrix(self, outputs: int, keeps_type: bool = False) -> Joined:
        """This module's `weight`, [outputs, inputs]."""
        return Joined({self.name: outputs}, keeps_type=keeps_type)

    def stacked(self, **outputs: int) -> Joined:
        """Modules below this one that read the same input, as one matrix. Their results lie side by side."""
        return Joined({self[name].name: count for name, count in outputs.items()})

    def swiglu(self, gate: str, up: str, outputs: int) -> Joined:
        """Two modules below this one, as one matrix whose result is silu(gate(x)) * up(x)."""
        return Joined({self[gate].name: outputs, self[up].name: outputs}, SILU)

    def geglu(self, gate: str, up: str, outputs: int) -> Joined:
        """The same with GELU, in its tanh form."""
        return self.swiglu(gate, up, outputs)._replace(gate=GELU)

    def fused_swiglu(self, outputs: int) -> Joined:
        """This module's `weight`, whose first half is the gate."""
        return Joined({self.name: 2 * outputs}, SILU)

    def experts(self, count: int, matrix: Callable[["Weights"], Joined]) -> Joined:
        """That matrix of each of the modules 0, 1, 2 and so on below this one."""
        each = [matrix(self[str(number)]) for number in range(count)]
        modules = {name: rows for own in each for name, rows in own.modules.items()}
        return each[0]._replace(modules=modules, experts=count)

    def rms_norm(self, epsilon: float, plus: float = 0.0, times: float = 1.0) -> NormWeight:
        """RMSNorm that scales by `(weight + plus) * times`."""
        return NormWeight(self["weight"].name, epsilon, plus, times)

    def layer_norm(self, epsilon: float) -> NormWeight:
        """LayerNorm with this module's `weight` and `bias`."""
        return NormWeight(self["weight"].name, epsilon, bias=self["bias"].name)

    def kernel(self, channels: int, taps: int) -> Vector:
        """This module's `weight`, of a depthwise convolution."""
        return Vector({self["weight"].name: channels * taps}, columns=taps)

    def vector(self, length: int) -> Vector:
        """The tensor of this very name."""
        return Vector({self.name: length})
