"""What the ops work on: packed matrices, the KV cache and the plan of a pass."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Tensor: TypeAlias = Any  # a paddle.Tensor; Paddle is imported late, and only through framework.py

PANEL = 32  # outputs that are packed together
GROUP = 32  # inputs that share a scale
GATE_RUN = PANEL // 2  # a gated matrix alternates this many gate rows with as many up rows
EXPERT_RUN = 2 * PANEL  # each expert's rows in a matrix are padded to a multiple of this


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


class MatrixShape(NamedTuple):
    format: str
    outputs: int
    inputs: int


class Matrix(NamedTuple):
    """A weight [outputs, inputs]. The layout of `data` belongs to the ops that made it."""

    data: Tensor
    format: str
    outputs: int
    inputs: int

    @property
    def shape(self) -> MatrixShape:
        return MatrixShape(self.format, self.outputs, self.inputs)


class LowRank(NamedTuple):
    """An adapter beside a matrix W, both parts in float formats. The product becomes W x + up (down x)."""

    down: Matrix  # [rank, inputs]
    up: Matrix  # [outputs, rank], with its rows in W's order


class CacheShape(NamedTuple):
    layers: int
    kv_heads: int
    head_dim: int
    block_size: int
    dtype: str  # float32, float16, or int8 with a scale for each key and each value
    window: int = 0  # if not 0, its layers attend only to that many of the last keys


class Cache(NamedTuple):
    """Keys and values. The layout of `data` belongs to the ops that made it."""

    data: Tensor
    shape: CacheShape
    tables: Tensor | None = None  # for one call, in place of the plan's, where it has blocks of its own


class Plan(NamedTuple):
    """What each row of a pass attends to. All int32.

    A slot counts tokens along a sequence's block table. A row's key and value are stored at `slot`, and it
    sees slots [0, prefix) and then `extras[extra_start : extra_start + extra_count]`, in that order. A row
    that is turned by LongRoPE's long frequencies has `~position`.
    """

    rows: Tensor  # [rows, 6]: sequence, position, slot, prefix, extra_start, extra_count
    tables: Tensor  # [sequences, blocks]
    extras: Tensor  # [at least 1]


class StateShape(NamedTuple):
    """Of all of a model's recurrent layers together, in float32 values."""

    frame: int  # a sequence's state
    entry: int  # what is logged of one token


NOWHERE = -1


def level(number: int) -> int:
    """The place of a level of scratch memory. There are 16."""
    return NOWHERE - 1 - number


class Recurrence(NamedTuple):
    """The recurrent layers' memory, and the steps that a pass takes through it.

    A step is one token. It reads the state at the place `before`, and leaves the next at `after`. A place is
    a frame's number, a `level` that lasts for the sequence's steps, or NOWHERE: zeros to read, and nothing to
    write. A step with a `row` gives that row's result, and is written to any `entry` of the log. With a row
    of -1 it is replayed from its entry. Sequences run at once, so none may write what another one uses, and
    no entry is both read and written.
    """

    frames: Tensor  # float32 [frames, StateShape.frame]; the order within a layer belongs to the ops
    log: Tensor  # float32 [entries, StateShape.entry]
    steps: Tensor  # int32 [steps, 5]: sequence, row, entry, before, after. Sequences rise


class Sampling(NamedTuple):
    """The operands of `Ops.sample`."""

    logits: Tensor
    settings: Tensor  # a float64 RowSettings a row, which points into the next three
    tokens: Tensor  # int32
    biases: Tensor  # float64
    masks: Tensor  # int32 [at least 1, a word for each 32 tokens]: a token's bit, from the lowest, allows it
    top_count: int
    asked_width: int


def blank_masks(vocabulary: int, count: int = 1) -> NDArray[np.int32]:
    """For `Sampling.masks`."""
    return np.zeros((count, -(-vocabulary // 32)), np.int32)
