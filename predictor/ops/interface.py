"""What each op computes. `native.py` runs the custom ops, and `plain.py` their plain Paddle twins."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from predictor.ops import machine

Tensor: TypeAlias = Any  # a paddle.Tensor; Paddle is imported late, and only through framework.py

PANEL = 32  # outputs that are packed together
GROUP = 32  # inputs that share a scale
GATE_RUN = PANEL // 2  # a gated matrix alternates this many gate rows with as many up rows
FORMAT_BITS = {"float32": 32, "bfloat16": 16, "float16": 16, "int8": 8, "int6": 6, "int4": 4, "int1": 1}
SIGN_GROUP = 128  # inputs that share a scale in int1, whose matrices have a multiple of this many
# The weights and bytes of a GGUF block that fits each format unchanged: Q8_0, Q4_0 and Q1_0.
GGUF_BLOCKS = {"int8": (GROUP, 34), "int4": (GROUP, 18), "int1": (SIGN_GROUP, 18)}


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

    def tensors_beside(self, base: Matrix) -> tuple[Tensor, Tensor]:
        if (self.down.inputs, *self.up.shape[1:]) != (base.inputs, base.outputs, self.down.outputs):
            raise ValueError(f"an adapter of {self.down.shape} and {self.up.shape} does not fit {base.shape}")
        return self.down.data, self.up.data


class Layer(NamedTuple):
    attention_norm: Tensor
    qkv: Matrix
    attention_out: Matrix
    mlp_norm: Tensor
    gate_up: Matrix
    down: Matrix
    qkv_bias: Tensor | None = None  # [(heads + 2 * kv_heads) * head_dim]
    query_norm: Tensor | None = None  # [head_dim]: an RMS norm of each head, before the rotation
    key_norm: Tensor | None = None
    window: int = 0  # as in Ops.attention
    # For qkv, attention_out, gate_up and down.
    adapters: tuple[LowRank | None, LowRank | None, LowRank | None, LowRank | None] | None = None


@dataclass(frozen=True)
class LayerStack:
    """Consecutive decoder layers."""

    layers: Sequence[Layer]
    first_layer: int
    heads: int
    frequencies: Tensor  # [head_dim / 2], of the rotary embedding
    epsilon: float

    @cached_property
    def operands(self) -> tuple[list[Tensor], list[int], list[int]]:
        """The weights, parts and windows that AsLayers in custom_ops/bindings/cache_checks.h reads."""
        weights, parts = [], []
        for layer in self.layers:
            weights += [part.data if isinstance(part, Matrix) else part for part in layer[:6]]
            vectors = (layer.qkv_bias, layer.query_norm, layer.key_norm)
            weights += [vector for vector in vectors if vector is not None]
            adapters = layer.adapters or (None,) * 4
            bases = (layer.qkv, layer.attention_out, layer.gate_up, layer.down)
            for adapter, base in zip(adapters, bases, strict=True):
                weights += adapter.tensors_beside(base) if adapter else ()
            parts.append(sum((part is not None) << bit for bit, part in enumerate((*vectors, *adapters))))
        return weights, parts, [min(layer.window, 2**31 - 1) for layer in self.layers]


class CacheShape(NamedTuple):
    layers: int
    kv_heads: int
    head_dim: int
    block_size: int
    dtype: str  # float16 or float32


class Cache(NamedTuple):
    """Keys and values. The layout of `data` belongs to the ops that made it."""

    data: Tensor
    shape: CacheShape


class Plan(NamedTuple):
    """What each row of a pass attends to. All int32.

    A slot counts tokens along a sequence's block table. A row's key and value are stored at `slot`, and it
    sees slots [0, prefix) and then `extras[extra_start : extra_start + extra_count]`, in that order.
    """

    rows: Tensor  # [rows, 6]: sequence, position, slot, prefix, extra_start, extra_count
    tables: Tensor  # [sequences, blocks]
    extras: Tensor  # [at least 1]


class Framework(Protocol):
    """What the custom ops need of Paddle: framework.py. The GPU proof hands them a stand-in."""

    def share(self, array: NDArray[Any]) -> Tensor:
        """A CPU tensor on a C-contiguous array's own memory. uint16 is bfloat16."""

    def run_custom_op(self, name: str, *arguments: Any) -> Any: ...

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        """On the CPU."""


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
    bit_exact: bool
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
    def take_rows(self, x: Tensor, rows: Sequence[int]) -> Tensor: ...

    @abstractmethod
    def matrix_bytes(self, shape: MatrixShape) -> int: ...

    @abstractmethod
    def new_matrices(self, shapes: Sequence[MatrixShape]) -> list[Matrix]: ...

    @abstractmethod
    def pack(self, matrix: Matrix, rows: NDArray[Any], first_row: int = 0) -> None:
        """Stores float rows in the matrix's format, from `first_row` on, which is a multiple of PANEL."""

    @abstractmethod
    def pack_blocks(self, matrix: Matrix, blocks: NDArray[np.uint8], first_row: int = 0) -> None:
        """As `pack`, for [rows, bytes of a row] of the format's GGUF_BLOCKS, which keep their values."""

    @abstractmethod
    def embed(self, tokens: Tensor, matrix: Matrix) -> Tensor:
        """The matrix's rows at these int32 indices, in float32."""

    @abstractmethod
    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        *,
        norm: Tensor | None = None,
        epsilon: float = 0.0,
        residual: Tensor | None = None,
        gated: bool = False,
        adapter: LowRank | None = None,
    ) -> Tensor:
        """`rms_norm(x) @ matrix.T`, then `+ residual`, or `silu(gate) * up` if gated.

        On the CPU, an integer matrix has each group of x first rounded to 8 bits, and on avx512_bf16 a
        bfloat16 one has x rounded to bfloat16. On a GPU, x is rounded to a 16-bit matrix's type, and an
        integer matrix is multiplied as bfloat16. An adapter is added before the residual or the gate. It
        reads the normed x: unrounded on the CPU, and on a GPU as the matrix does.
        """

    @abstractmethod
    def block_bytes(self, shape: CacheShape) -> int: ...

    @abstractmethod
    def new_cache(self, shape: CacheShape, blocks: int) -> Cache:
        """On the CPU, a block takes memory only once it is written."""

    @abstractmethod
    def attention(
        self,
        qkv: Tensor,
        frequencies: Tensor,
        plan: Plan,
        cache: Cache,
        layer: int,
        heads: int,
        window: int = 0,
    ) -> Tensor:
        """Rotates queries and keys, caches keys and values, then attends.

        [rows, (heads + 2 * kv_heads) * head_dim] -> [rows, heads * head_dim]

        With a `window`, a row attends only to that many of the last keys that the plan lets it see.
        """

    @abstractmethod
    def layers(self, hidden: Tensor, stack: LayerStack, plan: Plan, cache: Cache) -> Tensor:
        """Runs decoder layers: attention, then a gated MLP, each normed before and added after."""

    @abstractmethod
    def move_slots(self, cache: Cache, moves: Sequence[tuple[int, int]]) -> None:
        """Copies tokens, in order, between (from, to) slots of the whole cache."""

    @abstractmethod
    def sample(
        self,
        logits: Tensor,
        settings: Tensor,
        tokens: Tensor,
        biases: Tensor,
        top_count: int,
        asked_width: int,
    ) -> Tensor:
        """Biases, penalties, temperature, top-k, min-p, top-p and the keyed draw, for each row.

        `settings` is a float64 RowSettings a row, which points into the int32 `tokens` and float64 `biases`.
        Returns float64 [rows, 1 + 2 * top_count + asked_width, 3]: the draw, the top tokens after and then
        before penalties, and the tokens asked for, each as (token, final probability, raw log-probability).
        An unused entry has token -1; so has the draw if the logits hold NaN or every token is banned.
        """

    @abstractmethod
    def read_memory(self, buffer: Tensor) -> int:
        """The xor of an int32 [n, 64] tensor, for measuring how fast memory can be read."""
