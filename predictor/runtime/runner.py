"""A model together with its KV cache."""

import math
from collections.abc import Sequence

from predictor.errors import PredictorError
from predictor.models.base import Model
from predictor.ops.interface import Tensor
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

    def logits(self, feeds: Sequence[Feed]) -> Tensor | None:
        """One pass. Returns the logits of each feed's scored rows, in order, or None if there are none."""
        batch = flatten(feeds, self.ops)
        hidden = self.model.forward(batch, self.cache.storage)
        if not batch.scored_rows:
            return None
        if len(batch.scored_rows) < batch.row_count:
            hidden = self.ops.take_rows(hidden, batch.scored_rows)
        return self.model.logits(hidden)
