"""Turns a recorded graph into a program, by putting loaded weights in place of their descriptions."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from predictor.graph.graph import Graph
from predictor.graph.weights import Constant, Joined, Vector
from predictor.ops.interface import Ops
from predictor.ops.operands import LowRank, Matrix, Tensor
from predictor.ops.program import Embed, Instruction, Linear, Program, RmsNorm, Value


def bind(
    graph: Graph,
    ops: Ops,
    matrices: Mapping[str, Matrix],
    read: Callable[[str], NDArray[Any]],
    adapters: Mapping[str, LowRank],
) -> tuple[Program, list[Value]]:
    """Also returns the graph's taps. Matrices and adapters go by `Joined.name`, and `read` gives a vector."""
    instructions: list[Instruction] = []
    values: list[Value] = []  # for each of the graph's, since an embedding's adapter adds instructions
    constants: dict[Constant, Tensor] = {}  # a back end knows like layers by their very tensor of frequencies

    def add(instruction: Instruction) -> Value:
        instructions.append(instruction)
        return Value(len(instructions) - 1, instruction.width)

    def loaded(field: Any) -> Any:
        match field:
            case Value(place):
                return values[place]
            case list():
                return [loaded(part) for part in field]
            case RmsNorm(weight, epsilon):
                return RmsNorm(loaded(weight), epsilon)
            case Joined():
                return matrices[field.name]
            case Vector(lengths, scale):
                pieces = [read(name).astype(np.float32) for name in lengths]
                return ops.tensor(np.concatenate(pieces) * np.float32(scale))
            case Constant(numbers):
                if field not in constants:
                    constants[field] = ops.tensor(np.array(numbers, np.float32))
                return constants[field]
        return field

    for described in graph.instructions:
        own = type(described)(*map(loaded, described))
        adapter = next((adapters.get(field.name) for field in described if isinstance(field, Joined)), None)
        value = add(own._replace(adapter=adapter) if isinstance(own, Linear) else own)
        if adapter and isinstance(own, Embed):  # a token picks a row of `down`, which `up` then widens
            narrow = add(Embed(adapter.down.inputs, adapter.down, own.indices))
            value = add(Linear(own.width, narrow, adapter.up, add=value))
        values.append(value)
    return Program(instructions, values[-1]), loaded(graph.taps)
