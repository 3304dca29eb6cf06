"""A model together with its KV cache."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from predictor.errors import PredictorError
from predictor.models.base import Model
from predictor.models.decoder import Decoder
from predictor.ops.interface import LayerStack, Tensor
from predictor.state.batch import Feed, flatten
from predictor.state.kv_cache import KVCache

MOST_SLOTS = 1 << 28  # what the ops can index


class ModelRunner:
    def __init__(
        self, model: Model, context: int, sequences: int, block_size: int, memory: int | None
    ) -> None:
        """The cache may grow to `sequences` full contexts, within `memory` bytes or half of what is free."""
        self.model = model
        self.ops = model.ops
        shape = model.cache_shape(block_size)
        self.block_bytes = self.ops.block_bytes(shape)
        memory = self.ops.free_memory() // 2 if memory is None else memory
        wanted = sequences * math.ceil(context / block_size)
        blocks = min(wanted, memory // self.block_bytes, MOST_SLOTS // block_size)
        if blocks < 1:
            raise PredictorError(
                f"the KV cache has {memory} bytes, and one block takes {self.block_bytes}; "
                "raise kv_cache_memory or lower block_size"
            )
        self.cache = KVCache(self.ops, shape, blocks, moves_slots=model.takes_trees)
        self.context = min(context, blocks * block_size)
        self._pieces: list[LayerStack] = []
        self.hidden: NDArray[np.float32] | None = None
        """After `tap`: the last pass's [scored rows, depths, hidden_size]."""

    def decoder(self) -> Decoder:
        """The model, for a draft head to read."""
        if not isinstance(self.model, Decoder):
            raise PredictorError(
                "a draft head reads hidden states, which a wrapped PaddleNLP model does not give; "
                "use a model of a built-in family, or another speculate_method"
            )
        return self.model

    def tap(self, depths: Sequence[int]) -> None:
        """From now on, keeps the hidden states after each of these numbers of layers, and after the last."""
        self._pieces = self.decoder().pieces(depths)

    def logits(self, feeds: Sequence[Feed]) -> Tensor | None:
        """One pass. Returns the logits of each feed's scored rows, in order, or None if there are none."""
        batch = flatten(feeds, self.ops)
        if self._pieces:
            states = self.decoder().forward_in_pieces(batch, self.cache.storage, self._pieces)
            self.hidden = np.stack([state.numpy() for state in states], axis=1)[batch.scored_rows]
            hidden = states[-1]
        else:
            hidden = self.model.forward(batch, self.cache.storage)
        if not batch.scored_rows:
            return None
        if len(batch.scored_rows) < batch.row_count:
            hidden = self.ops.take_rows(hidden, batch.scored_rows)
        return self.model.logits(hidden)
