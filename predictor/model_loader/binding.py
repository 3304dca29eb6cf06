"""Turns a recorded graph into a program, by putting loaded weights in place of their descriptions."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from predictor.graph.graph import Graph
from predictor.graph.weights import Constant, Joined, Vector
from predictor.ops.interface import Ops
from predictor.ops.operands import LowRank, Matrix, Tensor
from predictor.ops.program import Embed, Experts, Instruction, Linear, Program, RmsNorm, Value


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
            case Vector():
                return ops.tensor(field.values(read))
            case Constant(numbers):
                if field not in constants:
                    constants[field] = ops.tensor(np.array(numbers, np.float32))
                return constants[field]
        return field

    for described in graph.instructions:
        own = type(described)(*map(loaded, described))
        beside = [adapters.get(field.name) for field in described if isinstance(field, Joined)]
        if isinstance(own, Linear):
            own = own._replace(adapter=beside[0])
        elif isinstance(own, Experts):
            own = own._replace(gate_up_adapter=beside[0], down_adapter=beside[1])
        value = add(own)
        if isinstance(own, Embed) and (
            adapter := beside[0]
        ):  # a token picks a row of `down`, which `up` widens
            narrow = add(Embed(adapter.down.inputs, adapter.down, own.indices))
            value = add(Linear(own.width, narrow, adapter.up, add=value))
        values.append(value)
    return Program(instructions, values[-1]), loaded(graph.taps)
