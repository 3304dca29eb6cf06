"""A model together with its groups of the KV cache."""

import math
from collections.abc import Sequence

from predictor.arguments import LONGEST_DRAFT
from predictor.errors import PredictorError
from predictor.model_loader.base import Head, Model
from predictor.model_loader.decoder import Decoder
from predictor.ops.operands import CacheShape, Tensor
from predictor.runtime.cache_budget import divide_memory, divide_states
from predictor.runtime.hidden_states import HiddenStates
from predictor.state.batch import Feed, flatten
from predictor.state.cache_groups import CacheGroup, HeadGroup, OpaqueGroup, TrailingGroup
from predictor.state.kv_cache import KVCache
from predictor.state.long_rope import LongRope
from predictor.state.state_group import StateGroup
from predictor.state.window_group import WindowGroup


class ModelRunner:
    def __init__(
        self,
        model: Model,
        cache: KVCache,
        groups: Sequence[CacheGroup],
        context: int,
        long_rope: LongRope,
        states: StateGroup | None = None,
    ) -> None:
        self.model = model
        self.ops = model.ops
        self.cache = cache
        self.groups = groups
        self.states = states
        self.long_rope = long_rope
        self.context = min(context, model.config.context_length, cache.total_blocks * cache.block_size)
        self._depths: tuple[int, ...] = ()
        self.hidden: list[HiddenStates] = []
        """After `tap`: for each feed of the last pass, its rows."""
        self.scored_hidden: HiddenStates | None = None
        """The same for the rows of its logits."""

    def tap(self, depths: Sequence[int]) -> None:
        """From now on, keeps the hidden states after each of these numbers of layers."""
        require_decoder(self.model)
        self._depths = tuple(depths)

    def logits(self, feeds: Sequence[Feed]) -> Tensor | None:
        """One pass. Returns the logits of each feed's scored rows, in order, or None if there are none."""
        batch = flatten(feeds, self.ops)
        caches = [group.for_pass(feeds) for group in self.groups]
        if self.states:
            with self.states.for_pass(feeds, batch.feed_rows) as recurrence:
                logits, tapped = self.model.forward(
                    batch._replace(recurrence=recurrence), caches, self._depths
                )
        else:
            logits, tapped = self.model.forward(batch, caches, self._depths)
        if depths := len(self._depths):
            self.hidden = [HiddenStates(tapped, depths, rows) for rows in batch.feed_rows]
            self.scored_hidden = HiddenStates(tapped, depths, batch.scored_rows)
        return logits if batch.scored_rows else None


def require_decoder(model: Model) -> Decoder:
    """For a draft head to read."""
    if not isinstance(model, Decoder):
        raise PredictorError(
            "a draft head reads hidden states, which a wrapped PaddleNLP model does not give; "
            "use a model of a built-in family, or another speculate_method"
        )
    return model


def _long_rope(model: Model) -> LongRope:
    short_length = model.config.rope.short_length if isinstance(model, Decoder) else None
    return LongRope(short_length) if short_length else LongRope()


def runners_on_one_cache(
    models: Sequence[Model],
    context: int,
    sequences: int,
    block_size: int,
    memory: int | None,
    in_int8: bool = False,
    prefill_chunk_size: int = 0,
    head: Head | None = None,
) -> list[ModelRunner]:
    """For the target and then any model that drafts for it. A head's group is the cache's `head`.

    The cache may grow to `sequences` full contexts, within `memory` bytes or half of what is free.
    """
    ops, shapes = models[0].ops, [model.cache_shapes(block_size) for model in models]
    shapes += [head.cache_shapes(block_size)] if head else []
    if in_int8:
        if not isinstance(models[0], Decoder):
            raise PredictorError(
                "cachekv_int8_type is not supported for a model that PaddleNLP runs; leave it out"
            )
        shapes = [[shape._replace(dtype="int8") for shape in own] for own in shapes]
    memory = ops.free_memory() // 2 if memory is None else memory
    # A pass feeds a prefill chunk, or the tokens that a mask block gave, and then a draft.
    pass_blocks = math.ceil((max(prefill_chunk_size, LONGEST_DRAFT) + LONGEST_DRAFT) / block_size)
    context_blocks = math.ceil(context / block_size)
    states: list[StateGroup | None] = [None] * len(models)
    if recurrent := {at: model.state_shape for at, model in enumerate(models) if model.state_shape}:
        block_bytes = sum(ops.block_bytes(shape) for own in shapes for shape in own)
        frames, entries, size = divide_states(
            [*recurrent.values()], memory, sequences, block_bytes, context_blocks
        )
        memory -= size
        for at, state_shape in recurrent.items():
            states[at] = StateGroup(ops, state_shape, frames, entries, trails=at > 0)
    blocks, windows = divide_memory(ops, shapes, memory, sequences, context_blocks, pass_blocks)

    def target_group(shape: CacheShape) -> CacheGroup:
        if shape in windows:
            return WindowGroup(ops, shape, windows[shape], pass_blocks)
        return (CacheGroup if models[0].takes_trees else OpaqueGroup)(ops, shape, blocks)

    groups = [[target_group(shape) for shape in shapes[0]]]
    groups += [[TrailingGroup(ops, shape, blocks) for shape in own] for own in shapes[1 : len(models)]]
    of_head: list[CacheGroup] = (
        [HeadGroup(ops, shape, blocks, head.shift) for shape in shapes[-1]] if head else []
    )
    cache = KVCache(
        [group for own in groups for group in own] + of_head, blocks, [own for own in states if own]
    )
    ropes = [_long_rope(models[0])]
    for model in models[1:]:
        ropes.append(_long_rope(model).beside(ropes[0], min(context, model.config.context_length)))
    return [
        ModelRunner(model, cache, own, context, rope, state)
        for model, own, rope, state in zip(models, groups, ropes, states, strict=True)
    ]
