"""A LoRA adapter, checked against its base and packed to run beside the base's matrices.

Nothing is merged: rounding the sum to 16 bits or fewer would lose much of a small update.
"""

import re
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from predictor.checkpoints import files
from predictor.checkpoints.base import Checkpoint
from predictor.checkpoints.gguf.checkpoint import GgufCheckpoint
from predictor.checkpoints.lora.base import Adapter, Base, Factor
from predictor.checkpoints.lora.opening import open_adapter
from predictor.checkpoints.lora.reordering import reorder
from predictor.checkpoints.naming import architectures_of
from predictor.checkpoints.text_model import wrappers_of
from predictor.errors import PredictorError
from predictor.graph.graph import Graph
from predictor.graph.weights import Joined
from predictor.model_loader.base import AdapterChoice
from predictor.model_loader.families import Recorded, all_families
from predictor.model_loader.tensors import squeezed, unused_tensors
from predictor.ops.interface import Ops
from predictor.ops.operands import EXPERT_RUN, LowRank, MatrixShape, round_up

_LARGEST_HALF = 65504
_IN_LAYER = re.compile(r"model\.layers\.(\d+)\.(.*)")


def _describe_base(checkpoint: Checkpoint, recorded: Recorded) -> Base:
    family, config, graph = recorded
    shared = None if checkpoint.config.get("architectures") or not family.gguf else family.gguf.architecture
    families = (
        family,
        *(other for other in all_families() if other.gguf and other.gguf.architecture == shared),
    )
    classes = [name for own in families for name in (own.architecture, *wrappers_of(own.model_type))]
    if not isinstance(checkpoint, GgufCheckpoint):  # its config has lost any wrapper's class
        classes += architectures_of(files.read_json(checkpoint.folder / files.CONFIG))
    return Base(
        families=families,
        classes=tuple(classes),
        config={**family.defaults, **checkpoint.config},
        num_heads=config.num_heads,
        num_kv_heads=config.num_kv_heads,
        head_dim=config.head_dim,
        tied_embeddings=config.tied_embeddings,
        shapes=graph.tensor_shapes(),
        unused=unused_tensors(recorded),
    )


def open_fitting_adapter(choice: AdapterChoice, checkpoint: Checkpoint, recorded: Recorded) -> Adapter:
    """Reads no tensor. The updates' scales include the user's."""
    base = _describe_base(checkpoint, recorded)
    adapter, expected = open_adapter(choice.path, base), base.shapes
    shapes = {name: tensors.shape(key) for name, (tensors, key) in adapter.replacements.items()}
    changes = {f"{module}.weight": update.shape for module, update in adapter.updates.items()}
    for name, shape in (*changes.items(), *shapes.items()):
        if name not in expected:
            raise adapter.misfit(f"it changes {name:.80}, which the model does not have")
        if expected[name] not in (shape, squeezed(shape) if name in shapes else shape):
            raise adapter.misfit(f"its {name} is {list(shape)}, and the model's is {list(expected[name])}")
    if adapter.covers_every_layer:
        changed = [found.groups() for found in map(_IN_LAYER.fullmatch, changes) if found]
        layers, kinds = {layer for layer, _ in changed}, {kind for _, kind in changed}
        alike = {found[1] for found in map(_IN_LAYER.fullmatch, expected) if found and found[2] in kinds}
        if layers != alike:
            raise adapter.misfit(
                f"it has {len(layers)} layers, and the model has {len(alike)} with those modules"
            )
    if naming := recorded.family.gguf:
        reorder(adapter, naming.layout(base.config).moved, isinstance(checkpoint, GgufCheckpoint))
    scaled = {module: one._replace(scale=one.scale * choice.scale) for module, one in adapter.updates.items()}
    return replace(adapter, updates=scaled)


def low_rank_shapes(adapter: Adapter, graph: Graph, format: str) -> list[MatrixShape]:
    """Of `down` and then `up`, for each matrix that the adapter changes."""
    shapes = []
    for joined in (*graph.products, *graph.tables):
        if rank := _rank(adapter, joined):
            down, up = (joined.experts * rank, joined.inputs), (joined.outputs, rank)
            if joined in graph.tables:
                down, up = up, down[::-1]
            shapes += [MatrixShape(format, *down), MatrixShape(format, *up)]
    return shapes


def load_low_ranks(adapter: Adapter, graph: Graph, format: str, ops: Ops) -> dict[str, LowRank]:
    """By the name of each matrix that the adapter changes."""
    matrices, low_ranks = iter(ops.new_matrices(low_rank_shapes(adapter, graph, format))), {}
    for joined in (*graph.products, *graph.tables):
        if not (rank := _rank(adapter, joined)):
            continue
        each = [_join(adapter, own, rank, joined.outputs // joined.experts) for own in joined.each()]
        down, up = (np.concatenate(halves) for halves in zip(*each, strict=True))
        if joined in graph.tables:  # a token picks a row of the stored `up`, so the two change places
            down, up = up, down.T
        low_ranks[joined.name] = LowRank(next(matrices), next(matrices))
        for matrix, values in zip(low_ranks[joined.name], (down, up), strict=True):
            if not (np.abs(values) <= _LARGEST_HALF).all():
                raise PredictorError(
                    f"the adapter {adapter.name} has NaN or huge values for {joined.name}; "
                    "download it again, or take an earlier checkpoint of its training"
                )
            ops.pack(matrix, values)
    return low_ranks


def _downs(adapter: Adapter, joined: Joined) -> list[Factor]:
    """The modules of an adapter that was trained on a fused matrix share one."""
    return list(dict.fromkeys(adapter.updates[m].down for m in joined.modules if m in adapter.updates))


def _rank(adapter: Adapter, joined: Joined) -> int:
    """Of each expert, with its padding, or of the one matrix."""
    most = max(sum(down.shape[0] for down in _downs(adapter, own)) for own in joined.each())
    return round_up(most, EXPERT_RUN) if joined.experts > 1 else most


def _join(
    adapter: Adapter, joined: Joined, rank: int, outputs: int
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """The modules' `down`s stacked, and a block-diagonal `up` that carries their scales. Both are padded."""
    downs, columns, end = np.zeros((rank, joined.inputs), np.float32), {}, 0
    for down in _downs(adapter, joined):
        columns[down] = slice(end, end := end + down.shape[0])
        downs[columns[down]] = joined.in_input_order(down.read())

    def read_up(module: str, start: int, stop: int) -> NDArray[np.float32]:
        rows = np.zeros((stop - start, rank), np.float32)
        if update := adapter.updates.get(module):
            rows[:, columns[update.down]] = update.up.read()[start:stop].astype(np.float32) * update.scale
        return rows

    return downs, np.pad(joined.rows(read_up, 0, joined.outputs), ((0, outputs - joined.outputs), (0, 0)))
