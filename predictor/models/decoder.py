"""The decoder: a flat batch and a paged cache in, hidden states and logits out."""

from collections.abc import Sequence
from dataclasses import replace

from predictor.checkpoints.base import Checkpoint
from predictor.models.adapters import open_fitting_adapter
from predictor.models.base import AdapterChoice
from predictor.models.config import parse_config
from predictor.models.weights import load_weights
from predictor.ops.interface import Cache, CacheShape, LayerStack, Ops, Tensor
from predictor.state.batch import FlatBatch


class Decoder:
    takes_trees = True

    def __init__(
        self,
        checkpoint: Checkpoint,
        ops: Ops,
        dtype: str | None = None,
        quant_type: str = "",
        adapter: AdapterChoice | None = None,
    ) -> None:
        self.bit_exact = ops.bit_exact
        self.config = config = parse_config(checkpoint.config)
        self.ops = ops
        lora = open_fitting_adapter(adapter, checkpoint, config) if adapter else None
        self.adapter_fingerprint = lora.fingerprint() if lora else None
        self.weights = load_weights(checkpoint, config, ops, quant_type or dtype, lora)
        self.dtype = dtype or self.weights.description
        self.storage = self.weights.description + (" with a LoRA adapter" if lora else "")
        frequencies = ops.tensor(config.rotary_frequencies())
        self._stack = LayerStack(self.weights.layers, 0, config.num_heads, frequencies, config.norm_eps)

    @property
    def bytes_per_pass(self) -> int:
        """The weights that one pass reads."""
        return sum(self.ops.matrix_bytes(matrix.shape) for matrix in self.weights.matrices_per_pass())

    def cache_shape(self, block_size: int) -> CacheShape:
        config, dtype = self.config, self.weights.working_type
        return CacheShape(config.num_layers, config.num_kv_heads, config.head_dim, block_size, dtype)

    def forward(self, batch: FlatBatch, cache: Cache) -> Tensor:
        """[rows, hidden_size], before the final norm."""
        return self.ops.layers(self._embed(batch), self._stack, batch.plan, cache)

    def pieces(self, depths: Sequence[int]) -> list[LayerStack]:
        """The stack, cut after each of these numbers of layers, which rise. The last piece ends the stack."""
        ends = sorted({*depths, self.config.num_layers})
        return [
            replace(self._stack, layers=self._stack.layers[start:end], first_layer=start)
            for start, end in zip([0, *ends], ends, strict=False)
        ]

    def forward_in_pieces(self, batch: FlatBatch, cache: Cache, pieces: Sequence[LayerStack]) -> list[Tensor]:
        """The hidden states after each piece. The last is what `forward` gives, to the bit."""
        states = [self._embed(batch)]
        for piece in pieces:
            states.append(self.ops.layers(states[-1], piece, batch.plan, cache))
        return states[1:]

    def _embed(self, batch: FlatBatch) -> Tensor:
        hidden = self.ops.embed(batch.tokens, self.weights.embedding)
        if adapter := self.weights.embedding_adapter:
            hidden = self.ops.linear(self.ops.embed(batch.tokens, adapter.down), adapter.up, residual=hidden)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, vocab_size]"""
        weights, epsilon = self.weights, self.config.norm_eps
        return self.ops.linear(
            hidden, weights.output, norm=weights.final_norm, epsilon=epsilon, adapter=weights.output_adapter
        )
