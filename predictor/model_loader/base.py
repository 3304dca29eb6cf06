"""What the engine needs of a model."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from predictor.ops.interface import Ops
from predictor.ops.operands import Cache, CacheShape, StateShape, Tensor
from predictor.state.batch import FlatBatch


class AdapterChoice(NamedTuple):
    path: str
    scale: float


class Limits(Protocol):
    @property
    def vocab_size(self) -> int: ...

    @property
    def context_length(self) -> int: ...

    @property
    def hidden_size(self) -> int: ...

    @property
    def num_layers(self) -> int: ...


class Model(Protocol):
    ops: Ops
    dtype: str
    storage: str
    """How the weights are held, for the start-up line."""
    is_batch_invariant: bool
    """Whether a row's logits are the same to the bit, whatever else is in the pass."""
    takes_trees: bool
    state_shape: StateShape | None
    """Of its recurrent layers, if it has any."""
    adapter_fingerprint: str | None

    @property
    def config(self) -> Limits: ...

    @property
    def bytes_per_pass(self) -> int:
        """The weights that one pass reads."""

    def cache_shapes(self, block_size: int) -> list[CacheShape]:
        """One for each group of like layers."""

    def forward(self, batch: FlatBatch, caches: Sequence[Cache], depths: tuple[int, ...]) -> Sequence[Tensor]:
        """The logits, [scored rows, vocab_size], and the hidden states after each of these numbers of layers,
        [rows, depths * hidden_size]. Either means nothing if it would be empty.
        """


class Head(Protocol):
    """A draft head with a cache."""

    @property
    def shift(self) -> int:
        """As `HeadGroup.shift`."""

    def cache_shapes(self, block_size: int) -> list[CacheShape]:
        """Just one."""
