"""The decoder: a flat batch and a paged cache in, hidden states and logits out."""

from predictor.checkpoints.base import Checkpoint
from predictor.errors import PredictorError
from predictor.models.base import AdapterChoice
from predictor.models.config import parse_config
from predictor.models.weights import load_weights
from predictor.ops.interface import Cache, CacheShape, LayerStack, Matrix, Ops, Tensor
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
        if adapter:
            raise PredictorError("lora_path is not supported; merge the adapter into the model first")
        self.adapter_fingerprint: str | None = None
        self.bit_exact = ops.bit_exact
        self.config = config = parse_config(checkpoint.config)
        self.ops = ops
        self.dtype = dtype or checkpoint.weights.dtype("model.layers.0.mlp.down_proj.weight")
        self.storage = quant_type or self.dtype
        self.weights = load_weights(checkpoint, config, ops, self.storage)
        frequencies = ops.tensor(config.rotary_frequencies())
        self._stack = LayerStack(self.weights.layers, 0, config.num_heads, frequencies, config.norm_eps)

    @property
    def bytes_per_pass(self) -> int:
        """The weights that one pass reads."""
        parts = [self.weights.output, *(part for layer in self.weights.layers for part in layer)]
        return sum(self.ops.matrix_bytes(part.shape) for part in parts if isinstance(part, Matrix))

    def cache_shape(self, block_size: int) -> CacheShape:
        # float16 keeps three more bits than bfloat16, and keys and values don't need the range.
        dtype = "float32" if self.storage == "float32" else "float16"
        config = self.config
        return CacheShape(config.num_layers, config.num_kv_heads, config.head_dim, block_size, dtype)

    def forward(self, batch: FlatBatch, cache: Cache) -> Tensor:
        """[rows, hidden_size], before the final norm."""
        hidden = self.ops.embed(batch.tokens, self.weights.embedding)
        return self.ops.layers(hidden, self._stack, batch.plan, cache)

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, vocab_size]"""
        weights = self.weights
        return self.ops.linear(hidden, weights.output, norm=weights.final_norm, epsilon=self.config.norm_eps)
