"""A product as several instructions, where one matrix can't hold its modules as they are."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from predictor.graph.weights import Constant, Joined, Vector
from predictor.ops import program as code
from predictor.ops.program import Instruction, Value


def record_apart(
    add: Callable[[Instruction], Value], own: code.Linear, runs: Sequence[Sequence[str]]
) -> Value:
    """Records the same result, with a product for each run of the matrix's modules."""
    whole: Any = own.matrix
    parts = []
    for run in runs:
        matrix: Any = whole._replace(modules={module: whole.modules[module] for module in run}, gate=None)
        bias = own.bias and own.bias._replace(lengths=biases_of(matrix).lengths)
        parts.append(add(code.Linear(matrix.width, own.x, matrix, own.norm, bias=bias)))
    if own.gate is not None:
        gate = add(code.Elementwise(own.width, own.gate, parts[0]))
        return add(code.Elementwise(own.width, code.MULTIPLY, gate, parts[1]))
    joined = add(code.Join(own.width, parts))
    return add(code.Elementwise(own.width, code.ADD, joined, own.add)) if own.add else joined


def record_in_order(
    add: Callable[[Instruction], Value], orders: Mapping[str, tuple[int, ...]], own: Instruction
) -> Value:
    """Records the same result, with a product's input in the order that all its modules share, if any."""
    matrix: Any = own.matrix if isinstance(own, code.Linear) else None
    if not isinstance(own, code.Linear) or not (order := orders.get(next(iter(matrix.modules)))):
        return add(own)
    width = own.x.width
    x = add(code.Norm(width, own.x, own.norm, width)) if own.norm else own.x
    x = add(code.Permute(width, x, Constant(order)))
    return add(own._replace(x=x, norm=None, matrix=matrix._replace(input_order=order)))


def biases_of(matrix: Joined) -> Vector:
    return Vector(
        {f"{module}.bias": rows for module, rows in matrix.modules.items()},
        orders={f"{module}.bias": order for module, order in matrix.orders.items()},
    )
