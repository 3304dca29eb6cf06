"""A network as a flat list of instructions, which one op runs. A back end knows these, and no architecture.

Each instruction gives a float32 value of [rows, width]. Only a call decides the rows. Until a model is
loaded, a weight's field holds its description: see predictor/graph.
"""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias, get_args

import numpy as np
from numpy.typing import NDArray

from predictor.ops.operands import Cache, LowRank, Matrix, Plan, Tensor


class Value(NamedTuple):
    """The result of the instruction at this place of the program."""

    place: int
    width: int


class RmsNorm(NamedTuple):
    """x / sqrt(mean(x^2) + epsilon) * weight"""

    weight: Tensor
    epsilon: float


class Input(NamedTuple):
    """A tensor of the call's. One with wider rows is cut into rows of this width."""

    width: int
    number: int


class Embed(NamedTuple):
    """The table's rows at one of the call's lists of indices."""

    width: int
    table: Matrix
    indices: int


class Take(NamedTuple):
    """The same of a value. If that list is empty, nothing that follows from it is run."""

    width: int
    x: Value
    indices: int


class Linear(NamedTuple):
    """`norm(x) @ matrix.T + adapter(norm(x))`, and then either SwiGLU or `+ add + bias`.

    For SwiGLU, silu(gate) * up, the matrix alternates GATE_RUN gate rows with as many up rows.

    On the CPU, an integer matrix has each group of x first rounded to 8 bits, and on avx512_bf16 a bfloat16
    one has x rounded to bfloat16. On a GPU, x is rounded to a 16-bit matrix's type, and an integer matrix is
    multiplied as bfloat16. An adapter reads x unrounded on the CPU, and on a GPU as the matrix does.
    """

    width: int
    x: Value
    matrix: Matrix
    norm: RmsNorm | None = None
    adapter: LowRank | None = None
    is_swiglu: bool = False
    add: Value | None = None
    bias: Tensor | None = None


class Norm(NamedTuple):
    """The RMSNorm of each run of `size` values in a row. Its weight is as wide as the row."""

    width: int
    x: Value
    norm: RmsNorm
    size: int


ADD, MULTIPLY = range(2)


class Elementwise(NamedTuple):
    """x with either another value, or one vector for all rows."""

    width: int
    operation: int
    x: Value
    y: Value | None = None
    vector: Tensor | None = None


class Join(NamedTuple):
    """Values side by side."""

    width: int
    parts: list[Value]


class Group(NamedTuple):
    """Which of the call's caches."""

    number: int


class Attention(NamedTuple):
    """Norms each query and key head, applies RoPE, writes the KV cache, and attends as the call's plan says.

    [rows, (heads + 2 * kv_heads) * head_dim] -> [rows, heads * head_dim]
    """

    width: int
    qkv: Value
    frequencies: Tensor  # RoPE's, [head_dim / 2], in radians a position
    heads: int
    group: Group
    layer: int  # within the group
    query_norm: RmsNorm | None = None
    key_norm: RmsNorm | None = None
    window: int = 0  # if not 0, a row attends only to that many of the last keys that the plan lets it see


# An opcode is a place in this list, as in custom_ops/common/program.h.
Instruction: TypeAlias = Input | Embed | Take | Linear | Norm | Elementwise | Join | Attention


class Call(NamedTuple):
    """What a program is run on."""

    indices: Sequence[Sequence[int]] = ()
    inputs: Sequence[Tensor] = ()
    plan: Plan | None = None
    caches: Sequence[Cache] = ()


@dataclass(frozen=True)
class Program:
    instructions: Sequence[Instruction]
    result: Value
    tapped: Value | None = None  # a second result: the hidden states that a draft head reads

    @classmethod
    def of(cls, *instructions: Instruction) -> "Program":
        """Whose result is the last one's."""
        return cls(instructions, Value(len(instructions) - 1, instructions[-1].width))

    def matrices_per_pass(self) -> Iterator[Matrix]:
        """Those that are read whole."""
        for own in self.instructions:
            if isinstance(own, Linear):
                yield from (own.matrix, *(own.adapter or ()))

    @cached_property
    def code(self) -> tuple[NDArray[np.int32], list[Tensor]]:
        """The words that custom_ops/bindings/program_checks.h reads, and the weights that they name.

        An instruction is its opcode and then its fields in order, with -1 for None. A tensor is its place
        among the op's operands: the words, the call's inputs, these weights, the plan's rows and extras, and
        each cache with its block tables.
        """
        first_weight = 1 + sum(isinstance(own, Input) for own in self.instructions)
        weights: dict[int, tuple[int, Tensor]] = {}
        after_weights: list[int] = []  # words that lack the number of weights
        words: list[int] = []

        def write(field: Any) -> None:
            match field:
                case None:
                    words.append(-1)
                case int():
                    words.append(min(field + 0, 2**31 - 1))
                case float():
                    words.extend(struct.unpack("i", struct.pack("f", field)))
                case Value(place):
                    words.append(place)
                case Matrix(data, _, outputs):
                    write((data, outputs))
                case LowRank(down, up):
                    write((down.data, up.data))
                case Group(number):
                    after_weights.extend(range(len(words), len(words) + 4))
                    words.extend(first_weight + at for at in (2 + 2 * number, 0, 3 + 2 * number, 1))
                case list():
                    write((len(field), *field))
                case tuple():
                    for part in field:
                        write(part)
                case _:
                    words.append(weights.setdefault(id(field), (first_weight + len(weights), field))[0])

        write((self.result, self.tapped, len(self.instructions)))
        for own in self.instructions:
            fields = (own.width, 1 + own.number) if isinstance(own, Input) else own
            write((get_args(Instruction).index(type(own)), *fields))
        for at in after_weights:
            words[at] += len(weights)
        return np.array(words, np.int32), [tensor for _, tensor in weights.values()]
