"""Streams a checkpoint's tensors into packed matrices, a few megabytes at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from predictor.checkpoints.base import Checkpoint
from predictor.errors import PredictorError
from predictor.models.config import ModelConfig
from predictor.ops.interface import GATE_RUN, PANEL, Layer, Matrix, MatrixShape, Ops, Tensor, round_up

SLAB_WEIGHTS = 2 << 20
EMBEDDING = "model.embed_tokens.weight"
OUTPUT = "lm_head.weight"

# The format of the layers, then of the output layer and embedding, whose errors reach the logits directly.
QUANTIZED_FORMATS = {"weight_only_int8": ("int8", "int8"), "weight_only_int4": ("int4", "int6")}


class Weights(NamedTuple):
    embedding: Matrix
    layers: list[Layer]
    final_norm: Tensor
    output: Matrix


class Source(NamedTuple):
    """The checkpoint's tensors behind one matrix, with their row counts: stacked, or interleaved if gated."""

    parts: dict[str, int]
    inputs: int
    format: str
    gated: bool = False

    @property
    def shape(self) -> MatrixShape:
        rows = [round_up(count, GATE_RUN) if self.gated else count for count in self.parts.values()]
        return MatrixShape(self.format, sum(rows), self.inputs)


def _layer_sources(config: ModelConfig, index: int, format: str) -> list[Source]:
    attention, mlp = (
        f"model.layers.{index}.self_attn.{{}}_proj.weight",
        f"model.layers.{index}.mlp.{{}}_proj.weight",
    )
    hidden, inner = config.hidden_size, config.intermediate_size
    queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
    qkv = {attention.format("q"): queries, attention.format("k"): keys, attention.format("v"): keys}
    return [
        Source(qkv, hidden, format),
        Source({attention.format("o"): hidden}, queries, format),
        Source({mlp.format("gate"): inner, mlp.format("up"): inner}, hidden, format, gated=True),
        Source({mlp.format("down"): hidden}, inner, format),
    ]


def _check_shape(checkpoint: Checkpoint, name: str, expected: tuple[int, ...]) -> None:
    found = checkpoint.weights.shape(name)
    if found != expected:
        raise PredictorError(
            f"{name} in {checkpoint.name} has shape {list(found)}, but config.json implies {list(expected)}; "
            "use the config.json that came with these weights"
        )


def _read_rows(checkpoint: Checkpoint, source: Source, start: int, stop: int) -> NDArray[Any]:
    """Rows start:stop of the joined matrix."""
    pieces, first = [], 0
    for name, count in source.parts.items():
        low, high = (start // 2, stop // 2) if source.gated else (max(start - first, 0), stop - first)
        if low < min(high, count):
            pieces.append(checkpoint.weights.read(name, low, min(high, count)))
        first += count
    if len({piece.dtype for piece in pieces}) > 1:
        pieces = [piece.astype(np.float32) for piece in pieces]
    if not source.gated:
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
    if missing := -len(pieces[0]) % GATE_RUN:
        pieces = [np.pad(piece, ((0, missing), (0, 0))) for piece in pieces]
    runs = [piece.reshape(-1, GATE_RUN * source.inputs) for piece in pieces]
    return np.concatenate(runs, axis=1).reshape(-1, source.inputs)


def _load_matrices(checkpoint: Checkpoint, sources: Sequence[Source], ops: Ops) -> list[Matrix]:
    for source in sources:
        for name, count in source.parts.items():
            _check_shape(checkpoint, name, (count, source.inputs))
    needed, free = sum(ops.matrix_bytes(source.shape) for source in sources), ops.free_memory()
    if needed > free:
        raise PredictorError(
            f"{checkpoint.name} needs {needed / 1e9:.2f} GB for its weights, but {free / 1e9:.2f} GB "
            "is free; use a smaller model, or quant_type weight_only_int8 or weight_only_int4"
        )
    matrices = ops.new_matrices([source.shape for source in sources])
    for source, matrix in zip(sources, matrices, strict=True):
        step = round_up(max(SLAB_WEIGHTS // source.inputs, 1), PANEL)
        for start in range(0, matrix.outputs, step):
            ops.pack(matrix, _read_rows(checkpoint, source, start, start + step), start)
    return matrices


def load_weights(checkpoint: Checkpoint, config: ModelConfig, ops: Ops, storage: str) -> Weights:
    """`storage` is a float type's name or a quant_type."""
    layer_format, vocabulary_format = QUANTIZED_FORMATS.get(storage, (storage, storage))

    def norm(name: str) -> Tensor:
        _check_shape(checkpoint, name, (config.hidden_size,))
        return ops.tensor(checkpoint.weights.read(name).astype(np.float32))

    norms = [
        (
            norm(f"model.layers.{i}.input_layernorm.weight"),
            norm(f"model.layers.{i}.post_attention_layernorm.weight"),
        )
        for i in range(config.num_layers)
    ]
    sources = [s for index in range(config.num_layers) for s in _layer_sources(config, index, layer_format)]
    if config.tied_embeddings:  # stored once, under either name
        tables = [
            OUTPUT if OUTPUT in checkpoint.weights and EMBEDDING not in checkpoint.weights else EMBEDDING
        ]
    else:
        tables = [OUTPUT, EMBEDDING]
    sources += [Source({name: config.vocab_size}, config.hidden_size, vocabulary_format) for name in tables]
    matrices = _load_matrices(checkpoint, sources, ops)
    layers = []
    for index, (attention_norm, mlp_norm) in enumerate(norms):
        qkv, attention_out, gate_up, down = matrices[4 * index : 4 * index + 4]
        layers.append(Layer(attention_norm, qkv, attention_out, mlp_norm, gate_up, down))
    return Weights(matrices[-1], layers, norm("model.norm.weight"), matrices[-len(tables)])
