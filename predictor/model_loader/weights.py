"""A checkpoint's weights and an adapter's: each given a format and loaded, once all are known to fit."""

import logging
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from predictor.checkpoints.base import Checkpoint
from predictor.checkpoints.lora.base import Adapter
from predictor.checkpoints.quantized.names import INPUT_ORDER, SORTED_WEIGHT
from predictor.checkpoints.quantized.settings import KEY
from predictor.errors import PredictorError
from predictor.graph.graph import Graph
from predictor.graph.weights import Joined
from predictor.model_loader import storage
from predictor.model_loader.adapters import load_low_ranks, low_rank_shapes
from predictor.model_loader.binding import bind
from predictor.model_loader.families import Recorded
from predictor.model_loader.matrices import Part, StoredMatrix, check_memory, load_matrices
from predictor.model_loader.tensors import find_tensors
from predictor.ops.formats import BLOCK_FORMATS
from predictor.ops.interface import Ops
from predictor.ops.operands import Matrix
from predictor.ops.program import Program, Value

logger = logging.getLogger("predictor")


class Loaded(NamedTuple):
    program: Program
    taps: list[Value]  # the hidden state after each layer
    description: str  # such as "bfloat16" or "Q4_K + Q6_K + IQ3_S as int8"
    working_type: str  # of the cache and of adapters
    parts: dict[str, Part]  # where each tensor came from


def load_weights(
    checkpoint: Checkpoint, recorded: Recorded, ops: Ops, asked: str | None, adapter: Adapter | None = None
) -> Loaded:
    """`asked` is a dtype or a quant_type. Without one, weights keep their stored values where they can."""
    graph, parts = recorded.graph, find_tensors(checkpoint, recorded)
    parts |= {name: Part(*place) for name, place in (adapter.replacements if adapter else {}).items()}
    if checkpoint.config.get(KEY):
        _refuse_spare_biases(checkpoint, parts)
    tables = [own.name for own in (graph.products[-1], *graph.tables)]
    return load_graph(checkpoint.name, graph, parts, ops, asked, tables, adapter)


def load_graph(
    name: str,
    graph: Graph,
    parts: dict[str, Part],
    ops: Ops,
    asked: str | None,
    tables: Collection[str],
    adapter: Adapter | None = None,
    shared: Mapping[str, Matrix] = {},
) -> Loaded:
    """`tables` names the embeddings and output layers. `shared` matrices are another model's, by name."""
    kinds = {name: part.kind for name, part in parts.items()}
    in_layers = [own for own in graph.products if own.name not in tables]
    if asked and storage.is_already(
        asked,
        (kinds[f"{module}.weight"] for own in in_layers if not own.keeps_type for module in own.modules),
    ):
        asked = None
    orders = {} if asked else _sort_inputs(in_layers, parts)
    graph = graph.split(
        lambda module: module in shared or storage.choose_format([parts[f"{module}.weight"].kind], asked),
        orders,
    )
    unshared = [own for own in (*graph.products, *graph.tables) if own.name not in shared]
    by_name = _choose_sources(unshared, tables, parts, asked)
    # A tied table is held once.
    distinct = {tuple(source.parts.values()): source for source in by_name.values()}
    sources = list(distinct.values())
    # float16 keeps three more bits than bfloat16, and keys, values and adapters don't need the range.
    working_type = (
        "float32"
        if all(own.format == "float32" for own in sources if not own.joined.keeps_type)
        else "float16"
    )
    beside = low_rank_shapes(adapter, graph, working_type) if adapter else []
    check_memory(name, [*(source.shape for source in sources), *beside], ops)
    low_ranks = load_low_ranks(adapter, graph, working_type, ops) if adapter else {}
    if not asked:
        _report_conversions(name, sources, ops)
    held = dict(zip(distinct, load_matrices(sources, ops), strict=True))
    matrices = {**shared, **{own: held[tuple(source.parts.values())] for own, source in by_name.items()}}
    program, taps = bind(graph, ops, matrices, lambda name: parts[name].read(), low_ranks)
    return Loaded(program, taps, asked or _describe(sources), working_type, parts)


def _refuse_spare_biases(checkpoint: Checkpoint, parts: dict[str, Part]) -> None:
    """A quantizer may write zeros for a module that has no bias, and only those may go unread."""
    tensors = checkpoint.weights
    for name in (weight.removesuffix("weight") + "bias" for weight in parts):
        if name in tensors and name not in parts and tensors.read(name).any():
            raise PredictorError(
                f"{checkpoint.name} has the tensor {tensors.stored_name(name)!r:.100}, which is not zero, "
                "and config.json has no place for it; use the config.json that came with these weights"
            )


def _sort_inputs(in_layers: Sequence[Joined], parts: dict[str, Part]) -> dict[str, tuple[int, ...]]:
    """Replaces parts with scattered groups by their sorted forms, and returns each such module's order.

    Experts share their input, and a draft head feeds the output layer itself, so those stay as they are.
    """
    orders = {}
    for module in (name for own in in_layers if own.experts == 1 for name in own.modules):
        tensors = parts[f"{module}.weight"].tensors
        by_group = Part(tensors, f"{module}.{SORTED_WEIGHT}")
        if by_group.name in tensors and by_group.kind in BLOCK_FORMATS:
            parts[f"{module}.weight"] = by_group
            orders[module] = tuple(tensors.read(f"{module}.{INPUT_ORDER}").astype(int).tolist())
    return orders


def _choose_sources(
    matrices: Sequence[Joined], tables: Collection[str], parts: dict[str, Part], asked: str | None
) -> dict[str, StoredMatrix]:
    """In the order of use, but for the embedding, which is last since a pass reads little of it."""
    sources = {}
    for joined in matrices:
        own = {module: parts[f"{module}.weight"] for module in joined.modules}
        wanted = None if joined.keeps_type and asked != "float32" else asked
        format = storage.choose_format({part.kind for part in own.values()}, wanted, joined.name in tables)
        sources[joined.name] = StoredMatrix(joined, own, format)
    return sources


def _is_kept(part: Part, source: StoredMatrix) -> bool:
    """Whether it is held at its stored values."""
    return source.as_blocks or source.format in (part.kind, "float32")


def _describe(sources: Sequence[StoredMatrix]) -> str:
    """Each way that weights are held, the commonest first."""
    counts: Counter[str] = Counter()
    for source in sources:
        for part in source.parts.values():
            label = part.kind if _is_kept(part, source) else f"{part.kind} as {source.format}"
            counts[label] += math.prod(part.shape)
    return " + ".join(label for label, _ in counts.most_common())


def _report_conversions(name: str, sources: Sequence[StoredMatrix], ops: Ops) -> None:
    changes, stored, held = set(), 0, 0.0
    for source in sources:
        for part in source.parts.values():
            if not _is_kept(part, source):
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
