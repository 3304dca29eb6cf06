"""A network as a flat list of instructions, which one op runs. A back end knows these, and no architecture.

Each instruction gives a float32 value of [rows, width]. Only a call decides the rows. Until a model is
loaded, a weight's field holds its description: see predictor/graph.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias, get_args

import numpy as np
from numpy.typing import NDArray

from predictor.ops.formats import NUMBERS
from predictor.ops.operands import Cache, LowRank, Matrix, Plan, Recurrence, StateShape, Tensor, round_up

# What an elementwise step does. GELU is its tanh form.
ADD, MULTIPLY, SILU, GELU, SIGMOID, TANH = range(6)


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
    """`norm(x) @ matrix.T + adapter(norm(x))`, and then either the gate or `+ add + bias`.

    A gate, SILU or GELU, gives gate(g) * u. The matrix then alternates GATE_RUN rows of g with as many of u.

    On the CPU, an integer matrix has each group of x first rounded to about 8 bits, and on avx512_bf16 a
    bfloat16 one has x rounded to bfloat16. On a GPU, x is rounded to a 16-bit matrix's type, and an integer
    matrix is multiplied as bfloat16. An adapter reads x unrounded on the CPU, and on a GPU as the matrix
    does.
    """

    width: int
    x: Value
    matrix: Matrix
    norm: RmsNorm | None = None
    adapter: LowRank | None = None
    gate: int | None = None
    add: Value | None = None
    bias: Tensor | None = None


class Norm(NamedTuple):
    """The RMSNorm of each run of `size` values in a row. Its weight is as wide as the row.

    With a bias it is a LayerNorm: the run's mean is first taken off.
    """

    width: int
    x: Value
    norm: RmsNorm
    size: int
    bias: Tensor | None = None


class Elementwise(NamedTuple):
    """A function of x. ADD and MULTIPLY take either another value, or one vector for all rows."""

    width: int
    function: int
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
    scale: float = 0.0  # of scores; 0 stands for 1 / sqrt(head_dim)
    soft_cap: float = 0.0  # if not 0, a score becomes soft_cap * tanh(score / soft_cap)
    magnitude: float = 1.0  # of RoPE's rotations, where the frequency is not 0
    long_frequencies: Tensor | None = None  # LongRoPE's, for the rows that the plan marks


class Permute(NamedTuple):
    """Any of x's columns, in any order."""

    width: int
    x: Value
    columns: Tensor  # float32 [width]


class Experts(NamedTuple):
    """`add` + the sum, over a row's `chosen` best experts and in that order, of weight * down(gate_up(x)).

    Experts are chosen by softmax(logits) + bias. A weight is the softmax alone, or if it `renormalises`, its
    share among the chosen. The matrices, an adapter's too, hold each expert's rows padded to EXPERT_RUN.
    """

    width: int
    x: Value
    logits: Value
    chosen: int
    renormalises: bool
    bias: Tensor | None
    inner: int
    gate_up: Matrix
    down: Matrix
    gate_up_adapter: LowRank | None = None
    down_adapter: LowRank | None = None
    gate: int = SILU
    add: Value | None = None


class State(NamedTuple):
    """Where a recurrent layer's part of a frame begins, and its part of an entry of the log."""

    frame: int
    entry: int


class Convolution(NamedTuple):
    """Causal and depthwise, along the steps of the call's recurrence."""

    width: int
    x: Value
    weight: Tensor  # [taps * width], tap by tap. The last is on the row itself
    taps: int
    has_silu: bool
    state: State

    @property
    def state_shape(self) -> StateShape:
        return StateShape((self.taps - 1) * self.width, self.width)


class DeltaRule(NamedTuple):
    """Gated DeltaNet, along the steps of the call's recurrence. For each value head, with its state S:

        k = k / sqrt(|k|^2 + 1e-6)        q = q / sqrt(|q|^2 + 1e-6) / sqrt(key_dim)
        S = exp(decay * softplus(a + dt_bias)) S
        S = S + sigmoid(b) k (v - S^T k)^T

    The result is S^T q.
    """

    width: int
    qkv: Value  # all queries, all keys, then all values
    beta_alpha: Value  # each value head's b, then their a
    decay: Tensor
    dt_bias: Tensor
    key_heads: int
    key_dim: int
    is_tiled: bool  # value head h has key head h % key_heads. Otherwise neighbours share one
    state: State

    @property
    def value_heads(self) -> int:
        return self.beta_alpha.width // 2

    @property
    def state_shape(self) -> StateShape:
        """As custom_ops/common/recurrence.h has it."""
        heads = self.value_heads
        frame = heads * self.key_dim * round_up(self.width // heads, 64)
        return StateShape(frame, self.key_heads * self.key_dim + self.width + heads)


class Top(NamedTuple):
    """A row's width / 2 largest columns, as floats, and then their log-softmax. A tie goes to the lower.

    A column is given as its item of `tokens`, if there are any. NaN counts as the lowest number.
    """

    width: int
    x: Value
    tokens: Tensor | None = None


class Lookup(NamedTuple):
    """The table's rows at the numbers in x's first column, which never leave the device. A bad one is 0."""

    width: int
    x: Value
    table: Matrix


# An opcode is a place in this list, as in custom_ops/common/program.h.
Instruction: TypeAlias = (
    Input
    | Embed
    | Take
    | Linear
    | Norm
    | Elementwise
    | Join
    | Attention
    | Permute
    | Experts
    | Convolution
    | DeltaRule
    | Top
    | Lookup
)


def with_values(own: Instruction, replace: Callable[[Value], Value]) -> Instruction:
    """The instruction with each value that it reads replaced."""
    if isinstance(own, Join):
        return own._replace(parts=[*map(replace, own.parts)])
    fields: Any = (replace(field) if isinstance(field, Value) else field for field in own)
    return type(own)(*fields)


class Call(NamedTuple):
    """What a program is run on."""

    indices: Sequence[Sequence[int]] = ()
    inputs: Sequence[Tensor] = ()
    plan: Plan | None = None
    caches: Sequence[Cache] = ()
    recurrence: Recurrence | None = None  # if, and only if, the program has recurrent layers


@dataclass(frozen=True)
class Program:
    instructions: Sequence[Instruction]
    result: Value
    tapped: Value | None = None  # a second result: the hidden states that a draft head reads

    @classmethod
    def of(cls, *instructions: Instruction) -> "Program":
        """Whose result is the last one's."""
        return cls(instructions, Value(len(instructions) - 1, instructions[-1].width))

    def matrices_per_pass(self) -> Iterator[tuple[Matrix, float]]:
        """Each with the share of it that one row reads."""
        for own in self.instructions:
            if isinstance(own, Linear):
                yield from ((matrix, 1) for matrix in (own.matrix, *(own.adapter or ())))
            elif isinstance(own, Experts):
                adapters = (*(own.gate_up_adapter or ()), *(own.down_adapter or ()))
                yield from (
                    (matrix, own.chosen / own.logits.width) for matrix in (own.gate_up, own.down, *adapters)
                )

    @cached_property
    def code(self) -> tuple[NDArray[np.int32], list[Tensor]]:
        """The words that custom_ops/bindings/program_checks.h reads, and the weights that they name.

        An instruction is its opcode and then its fields in order, with -1 for None. A tensor is its place
        among the op's operands: the words, the call's inputs, any recurrence, these weights, the plan's
        rows and extras, and each cache with its block tables.
        """
        after_inputs = 1 + sum(isinstance(own, Input) for own in self.instructions)
        is_recurrent = any(isinstance(own, Convolution | DeltaRule) for own in self.instructions)
        first_weight = after_inputs + len(Recurrence._fields) * is_recurrent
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
                case Matrix(data, format, outputs):
                    write((data, NUMBERS[format], outputs))
                case Group(number):
                    after_weights.extend(range(len(words), len(words) + 4))
                    words.extend(first_weight + at for at in (2 + 2 * number, 0, 3 + 2 * number, 1))
                case State():
                    write((*range(after_inputs, first_weight), *field))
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
