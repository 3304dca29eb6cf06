"""What each op computes. `native.py` runs the custom ops, and `plain.py` their plain Paddle twins."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from predictor.ops import machine
from predictor.ops.operands import Cache, CacheShape, Matrix, MatrixShape, Sampling, Tensor
from predictor.ops.program import Call, Embed, Input, Linear, Program, Take, Value


class Framework(Protocol):
    """What the custom ops need of Paddle: framework.py. The GPU proof hands them a stand-in."""

    def share(self, array: NDArray[Any]) -> Tensor:
        """A CPU tensor on a C-contiguous array's own memory. uint16 is bfloat16."""

    def run_custom_op(self, name: str, *arguments: Any) -> Any: ...


class GpuMemory(Protocol):
    """What the CUDA ops need besides: gpu_memory.py."""

    def empty(self, shape: Sequence[int], dtype: str) -> Tensor: ...

    def upload(self, array: NDArray[Any]) -> Tensor: ...

    def release_unused(self) -> None:
        """Gives the driver back what the pool holds and no tensor uses."""


class Ops(ABC):
    device = "cpu"
    prefill_chunk_size = 256
    """Unless the user gives one: enough to keep the device busy, and not to stall other requests."""
    free_draft_rows = 0
    """How many draft rows add next to nothing to a pass."""
    name: str
    threads: int
    is_batch_invariant: bool
    """Whether a row's result is the same to the bit, whatever else is in the pass."""

    def describe(self) -> str:
        """For the start-up line."""
        return f"{self.device} ({self.name}, {self.threads} thread{'s' * (self.threads > 1)})"

    def free_memory(self) -> int:
        """Bytes that weights and the cache can still have."""
        return machine.free_memory()

    def wait(self) -> None:  # noqa: B027
        """Returns once every op called so far has finished. Only timing needs it."""

    @abstractmethod
    def tensor(self, array: NDArray[Any]) -> Tensor:
        """A tensor of the array's values. It may share the array's memory."""

    @abstractmethod
    def matrix_bytes(self, shape: MatrixShape) -> int: ...

    @abstractmethod
    def new_matrices(self, shapes: Sequence[MatrixShape]) -> list[Matrix]: ...

    @abstractmethod
    def pack(self, matrix: Matrix, rows: NDArray[Any], first_row: int = 0) -> None:
        """Stores float rows in the matrix's format, from `first_row` on, which is a multiple of PANEL."""

    @abstractmethod
    def pack_blocks(self, matrix: Matrix, blocks: NDArray[np.uint8], first_row: int = 0) -> None:
        """As `pack`, for [rows, bytes of a row] of the format's stored blocks, which keep their values."""

    @abstractmethod
    def block_bytes(self, shape: CacheShape) -> int: ...

    @abstractmethod
    def new_cache(self, shape: CacheShape, blocks: int) -> Cache:
        """On the CPU, a block takes memory only once it is written."""

    def new_states(self, count: int, size: int) -> Tensor:
        """float32 [count, size], for a `Recurrence`. On the CPU, a row takes memory once it is written."""
        return self.tensor(machine.reserve_memory(4 * count * size).view(np.float32).reshape(count, size))

    @abstractmethod
    def run(self, program: Program, call: Call) -> Sequence[Tensor]:
        """The program's result and what it taps. One that is absent or has no rows means nothing."""

    @abstractmethod
    def move_slots(self, cache: Cache, moves: Sequence[tuple[int, int]]) -> None:
        """Copies tokens, in order, between (from, to) slots of the whole cache."""

    @abstractmethod
    def sample(self, operands: Sampling) -> Tensor:
        """Biases, penalties, a mask, temperature, top-k, min-p, top-p and the keyed draw, for each row.

        Returns float64 [rows, 1 + 2 * top_count + asked_width, 3]: the draw, the top tokens after and then
        before penalties, and the tokens asked for, each as (token, final probability, raw log-probability).
        An unused entry has token -1; so has the draw if the logits hold NaN or every token is banned.
        """

    @abstractmethod
    def read_memory(self, buffer: Tensor) -> int:
        """The xor of an int32 [n, 64] tensor, for measuring how fast memory can be read."""

    def embed(self, tokens: Sequence[int], table: Matrix) -> Tensor:
        """The table's rows at these indices, in float32."""
        return self.run(Program.of(Embed(table.inputs, table, 0)), Call([tokens]))[0]

    def take_rows(self, x: Tensor, rows: Sequence[int]) -> Tensor:
        return self.run(_taking(x.shape[1]), Call([rows], [x]))[0]

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        """`x @ matrix.T`"""
        product = Linear(matrix.outputs, Value(0, matrix.inputs), matrix)
        return self.run(Program.of(Input(matrix.inputs, 0), product), Call(inputs=[x]))[0]


@cache
def _taking(width: int) -> Program:
    return Program.of(Input(width, 0), Take(width, Value(0, width), 0))
