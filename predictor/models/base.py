"""What the engine needs of a model."""

from typing import NamedTuple, Protocol

from predictor.ops.interface import Cache, CacheShape, Ops, Tensor
from predictor.state.batch import FlatBatch


class AdapterChoice(NamedTuple):
    path: str
    scale: float


class Limits(Protocol):
    @property
    def vocab_size(self) -> int: ...

    @property
    def context_length(self) -> int: ...


class Model(Protocol):
    ops: Ops
    dtype: str
    storage: str
    """How the weights are held, for the start-up line."""
    bit_exact: bool
    """Whether a row's logits are the same to the bit, whatever else is in the pass."""
    takes_trees: bool
    adapter_fingerprint: str | None

    @property
    def config(self) -> Limits: ...

    @property
    def bytes_per_pass(self) -> int:
        """The weights that one pass reads."""

    def cache_shape(self, block_size: int) -> CacheShape: ...

    def forward(self, batch: FlatBatch, cache: Cache) -> Tensor:
        """[rows, hidden_size]"""

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, vocab_size]"""
