"""A language model of a family in `predictor/models`: a flat batch and a paged cache in, logits out."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from predictor.checkpoints.base import Checkpoint
from predictor.graph.graph import POSITIONS
from predictor.model_loader.adapters import open_fitting_adapter
from predictor.model_loader.base import AdapterChoice
from predictor.model_loader.families import record
from predictor.model_loader.weights import load_weights
from predictor.ops.interface import Ops
from predictor.ops.operands import Cache, CacheShape, Matrix, Tensor
from predictor.ops.program import Call, Embed, Instruction, Join, Linear, Norm, Program, Value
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
        self.ops, self.is_batch_invariant = ops, ops.is_batch_invariant
        self.family, self.config, self._graph = recorded = record(checkpoint.config)
        lora = open_fitting_adapter(adapter, checkpoint, recorded) if adapter else None
        self.adapter_fingerprint = lora.fingerprint() if lora else None
        self._loaded = loaded = load_weights(checkpoint, recorded, ops, quant_type or dtype, lora)
        self.parts = loaded.parts
        self.dtype = dtype or loaded.description
        self.storage = loaded.description + (" with a LoRA adapter" if lora else "")
        self.state_shape = self._graph.state_shape if self._graph.state_shape.frame else None
        self._embeds_positions = any(
            isinstance(own, Embed) and own.indices == POSITIONS for own in self._graph.instructions
        )
        self._programs: dict[tuple[int, ...], Program] = {(): loaded.program}  # by the depths that they tap

    @property
    def instructions(self) -> Sequence[Instruction]:
        return self._loaded.program.instructions

    @property
    def embedding(self) -> Matrix:
        return next(own.table for own in self.instructions if isinstance(own, Embed))

    @property
    def products(self) -> list[Linear]:
        """The last gives the logits."""
        return [own for own in self.instructions if isinstance(own, Linear)]

    @property
    def bytes_per_pass(self) -> int:
        read = self._loaded.program.matrices_per_pass()
        return round(sum(self.ops.matrix_bytes(matrix.shape) * share for matrix, share in read))

    def stored_vectors(self, names: Iterable[str]) -> list[NDArray[np.float32]]:
        """Those of them that the checkpoint has."""
        return [self.parts[name].read().astype(np.float32).ravel() for name in names if name in self.parts]

    def cache_shapes(self, block_size: int) -> list[CacheShape]:
        return self._graph.cache_shapes(block_size, self._loaded.working_type)

    def _state_after(self, layers: int) -> Value:
        """Before any, that is what the first norm reads."""
        if layers:
            return self._loaded.taps[layers - 1]
        return next(own.x for own in self.instructions if isinstance(own, Linear | Norm) and own.norm)

    def forward(self, batch: FlatBatch, caches: Sequence[Cache], depths: tuple[int, ...]) -> Sequence[Tensor]:
        if depths not in self._programs:
            program, parts = self._loaded.program, [self._state_after(depth) for depth in depths]
            join = Join(sum(part.width for part in parts), parts)
            tapped = Value(len(program.instructions), join.width)
            self._programs[depths] = Program([*program.instructions, join], program.result, tapped)
        positions = batch.positions if self._embeds_positions else ()
        call = Call((batch.tokens, batch.scored_rows, positions), (), batch.plan, caches, batch.recurrence)
        return self.ops.run(self._programs[depths], call)
