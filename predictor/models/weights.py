"""A checkpoint's weights and an adapter's: checked against the config, and only then loaded."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from predictor.checkpoints.base import EMBEDDING, OUTPUT, Checkpoint
from predictor.checkpoints.lora.base import Adapter
from predictor.errors import PredictorError
from predictor.models import layout, storage
from predictor.models.adapters import load_low_ranks, low_rank_shapes
from predictor.models.config import ModelConfig
from predictor.models.matrices import Part, Source, check_memory, load_matrices
from predictor.ops.interface import Layer, LowRank, Matrix, Ops, Tensor

logger = logging.getLogger("predictor")


class Weights(NamedTuple):
    embedding: Matrix
    layers: list[Layer]
    final_norm: Tensor
    output: Matrix
    embedding_adapter: LowRank | None  # its `down` is a table like the embedding: [vocab_size, rank]
    output_adapter: LowRank | None
    description: str  # such as "bfloat16" or "Q4_0 + Q6_K as int8"
    working_type: str  # of the cache and of adapters

    def matrices_per_pass(self) -> list[Matrix]:
        adapters = [self.output_adapter, *(one for layer in self.layers for one in layer.adapters or ())]
        matrices = [part for layer in self.layers for part in layer if isinstance(part, Matrix)]
        return [*matrices, self.output, *(half for adapter in adapters for half in adapter or ())]


def load_weights(
    checkpoint: Checkpoint, config: ModelConfig, ops: Ops, asked: str | None, adapter: Adapter | None = None
) -> Weights:
    """`asked` is a dtype or a quant_type. Without one, weights keep their stored values where they can."""
    parts = _find_parts(checkpoint, config, adapter)
    sources, asked = _choose_sources(config, parts, asked)
    # float16 keeps three more bits than bfloat16, and keys, values and adapters don't need the range.
    working_type = "float32" if all(source.format == "float32" for source in sources) else "float16"
    beside = low_rank_shapes(adapter, config, working_type) if adapter else []
    check_memory(checkpoint.name, [*(source.shape for source in sources), *beside], ops)
    low_ranks = load_low_ranks(adapter, config, working_type, ops) if adapter else {}
    if not asked:
        _report_conversions(checkpoint.name, sources, ops)
    matrices = load_matrices(sources, ops)

    def vector(names: Iterable[str], scale: float = 1.0) -> Tensor:
        pieces = [parts[name].tensors.read(parts[name].name).astype(np.float32) for name in names]
        return ops.tensor(np.concatenate(pieces) * np.float32(scale))

    layers = []
    for index, window in enumerate(config.windows):
        vectors = {
            field: vector(names, config.rotary.score_scale if field == "query_norm" else 1.0)
            for field, names in layout.layer_vectors(config, index).items()
        }
        qkv, out, gate_up, down = matrices[4 * index : 4 * index + 4]
        own = [low_ranks.get(next(iter(joined.modules))) for joined in layout.layer_matrices(config, index)]
        adapters = (own[0], own[1], own[2], own[3]) if any(own) else None
        layers.append(
            Layer(
                qkv=qkv,
                attention_out=out,
                gate_up=gate_up,
                down=down,
                window=window,
                adapters=adapters,
                **vectors,
            )
        )
    return Weights(
        embedding=matrices[-1],
        layers=layers,
        final_norm=vector([layout.FINAL_NORM]),
        output=matrices[4 * config.num_layers],
        embedding_adapter=low_ranks.get(EMBEDDING),
        output_adapter=low_ranks.get(OUTPUT),
        description=asked or _describe(sources),
        working_type=working_type,
    )


def _find_parts(checkpoint: Checkpoint, config: ModelConfig, adapter: Adapter | None) -> dict[str, Part]:
    """Where each tensor is read from."""
    tensors, shapes = checkpoint.weights, layout.tensor_shapes(config)
    parts = {name: Part(tensors, name) for name in shapes}
    if config.tied_embeddings:  # stored once, under either name
        embedding, output = f"{EMBEDDING}.weight", f"{OUTPUT}.weight"
        stored = output if output in tensors and embedding not in tensors else embedding
        parts[embedding] = parts[output] = parts[stored]
    for name, part in parts.items():
        if part.shape != shapes[name]:
            raise PredictorError(
                f"{part.name} in {checkpoint.name} has shape {list(part.shape)}, but config.json implies "
                f"{list(shapes[name])}; use the config.json that came with these weights"
            )
    for name in _telltale_names(config):
        if name in tensors and name not in shapes:
            logger.warning(
                "%s has %s, which its config.json has no place for, so such tensors are left out; "
                "if the answers are poor, use the config.json that came with these weights",
                checkpoint.name,
                name,
            )
            break
    return parts | {name: Part(*place) for name, place in (adapter.replacements if adapter else {}).items()}


def _telltale_names(config: ModelConfig) -> list[str]:
    """Tensors that weights have if they are of a deeper model, or of another family."""
    biases = [f"{module}.bias" for joined in layout.layer_matrices(config, 0) for module in joined.modules]
    deeper = f"model.layers.{config.num_layers}.input_layernorm.weight"
    return [deeper, *biases, "model.layers.0.self_attn.q_norm.weight"]


def _choose_sources(
    config: ModelConfig, parts: dict[str, Part], asked: str | None
) -> tuple[list[Source], str | None]:
    """The matrices to load, and what is left of `asked`: nothing, if the layers are stored that way."""
    matrices = layout.all_matrices(config)
    if parts[f"{EMBEDDING}.weight"] == parts[f"{OUTPUT}.weight"]:
        matrices.pop()
    stored = [{module: parts[f"{module}.weight"] for module in joined.modules} for joined in matrices]
    kinds = [[part.kind for part in own.values()] for own in stored]
    in_layers = 4 * config.num_layers
    layer_kinds = [kind for own in kinds[:in_layers] for kind in own]
    if asked and storage.is_already(asked, layer_kinds):
        asked = None
    widest = storage.widest_conversion(layer_kinds)
    formats = [storage.choose_format(own, asked, i >= in_layers, widest) for i, own in enumerate(kinds)]
    return list(map(Source, matrices, stored, formats)), asked


def _describe(sources: Sequence[Source]) -> str:
    """Each way that weights are held, the commonest first."""
    counts: Counter[str] = Counter()
    for source in sources:
        for part in source.parts.values():
            label = part.kind if storage.has_kernel(part.kind) else f"{part.kind} as {source.format}"
            counts[label] += math.prod(part.shape)
    return " + ".join(label for label, _ in counts.most_common())


def _report_conversions(name: str, sources: Sequence[Source], ops: Ops) -> None:
    changes, stored, held = set(), 0, 0.0
    for source in sources:
        for part in source.parts.values():
            if not storage.has_kernel(part.kind):
                changes.add(f"{part.kind} to {source.format}")
                stored += part.shape[0] * part.tensors.read_blocks(part.name, 0, 1).size
                held += ops.matrix_bytes(source.shape) * part.shape[0] / source.shape.outputs
    if changes:
        logger.warning(
            "%s: converting %s, for lack of a kernel; they take %s in memory, against %s in the file",
            name,
            ", ".join(sorted(changes)),
            _size(held),
            _size(stored),
        )


def _size(count: float) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.3g} MB"
