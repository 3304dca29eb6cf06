"""A network of PaddleNLP's own, behind the same interface as our decoder."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from predictor.checkpoints.base import Checkpoint
from predictor.checkpoints.paddlenlp_package import quiet_paddlenlp
from predictor.errors import PredictorError, one_line
from predictor.model_loader.base import AdapterChoice
from predictor.model_loader.wrapped.cache import PastLayout
from predictor.model_loader.wrapped.families import context_length, find_wrapped_family
from predictor.model_loader.wrapped.network import load_network
from predictor.ops.framework import paddle, share
from predictor.ops.interface import Ops
from predictor.ops.operands import Cache, CacheShape, StateShape, Tensor
from predictor.state.batch import FlatBatch


class _Limits(NamedTuple):
    vocab_size: int
    context_length: int
    hidden_size: int
    num_layers: int


class WrappedModel:
    """Runs a pass one sequence at a time, each after the past that its block table points to."""

    dtype = "float32"
    storage = "float32 in PaddleNLP's own layers (slower, and without bit-equality)"
    is_batch_invariant = False
    takes_trees = False
    state_shape: StateShape | None = None
    adapter_fingerprint: str | None = None

    def __init__(
        self,
        checkpoint: Checkpoint,
        ops: Ops,
        dtype: str | None = None,
        quant_type: str = "",
        adapter: AdapterChoice | None = None,
    ) -> None:
        self.ops = ops
        self._family = family = find_wrapped_family(checkpoint.config)
        for is_refused, option, mend in [
            (ops.device != "cpu", f"device {ops.device}", "set device to cpu"),
            (dtype not in (None, "float32"), f"dtype {dtype}", "leave it out, or set it to float32"),
            (quant_type, "quant_type", "leave it out"),
            (adapter, "lora_path", "merge the adapter into the model with PaddleNLP"),
        ]:
            if is_refused:
                raise PredictorError(
                    f"{option} is not supported for {family.architecture}, which PaddleNLP runs; {mend}"
                )
        paddle.base.core.set_num_threads(ops.threads)
        with quiet_paddlenlp():
            self._network = network = load_network(checkpoint, family, ops.free_memory())
        own = vars(network.config)
        sizes = (own.get("hidden_size") or own["n_embd"], own.get("num_hidden_layers") or own["n_layer"])
        self.config = _Limits(network.config.vocab_size, context_length(own), *sizes)
        self.bytes_per_pass = sum(4 * math.prod(tensor.shape) for tensor in network.parameters())
        # With this in place of its output layer the network returns hidden states, and only the rows
        # that are scored pay for logits.
        network.lm_head = _DeferredLayer(network.lm_head)
        try:
            self._layout = PastLayout(*(self._run([0] * count, 0, None)[1] for count in (2, 3)))
        except Exception as error:  # settings that it lacks fail only once it runs
            raise PredictorError(
                f"PaddleNLP cannot run {checkpoint.name} on the CPU ({one_line(error)}); use another model"
            ) from error

    def cache_shapes(self, block_size: int) -> list[CacheShape]:
        return [self._layout.cache_shape(block_size)]

    def forward(self, batch: FlatBatch, caches: Sequence[Cache], depths: tuple[int, ...]) -> Sequence[Tensor]:
        hidden = self._hidden(batch, *caches)
        if not batch.scored_rows:
            return None, None
        scored = self.ops.take_rows(hidden, batch.scored_rows)
        with paddle.no_grad():
            return self._network.lm_head.finish(scored.unsqueeze(0))[0].contiguous(), None

    def _hidden(self, batch: FlatBatch, cache: Cache) -> Tensor:
        """[rows, hidden_size], after the final norm."""
        tokens, rows, tables = np.array(batch.tokens), batch.plan.rows.numpy(), batch.plan.tables.numpy()
        sequences, positions, own_slots = rows[:, :3].T
        assert np.array_equal(positions, own_slots), "a draft is not a chain"
        block_size, hidden = cache.shape.block_size, []
        for own in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(sequences)) + 1):
            start, table = int(positions[own[0]]), tables[sequences[own[0]]]
            slots = (table[:, None] * block_size + np.arange(block_size)).ravel()[: start + len(own)]
            past = self._layout.gather(cache, slots[:start]) if start else None
            states, past = self._run(tokens[own].tolist(), start, past)
            self._layout.store(cache, slots[start:], past)
            hidden.append(states)
        return paddle.concat(hidden).contiguous()

    def _run(self, tokens: Sequence[int], start: int, past: Any) -> tuple[Tensor, Any]:
        end = start + len(tokens)
        inputs = {
            "input_ids": share(np.array([tokens], np.int64)),
            "attention_mask": share(np.ones((1, end), np.int64)),
            self._family.past_keyword: past,
        }
        if self._family.takes_positions:
            inputs["position_ids"] = share(np.arange(start, end, dtype=np.int64)[None])
        with paddle.no_grad(), quiet_paddlenlp():
            result = self._network(**inputs, use_cache=True, return_dict=True)
        return result.logits[0], result.past_key_values


class _DeferredLayer(paddle.nn.Layer):  # type: ignore[misc]
    """Passes its input through, and notes the other arguments, which differ between families."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, hidden: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        self.finish = lambda states: self.layer(states, *arguments, **keywords)
        return hidden
