"""A checkpoint's weights and an adapter's: each given a format and loaded, once all are known to fit."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from predictor.checkpoints.base import Checkpoint
from predictor.checkpoints.lora.base import Adapter
from predictor.graph.graph import Graph
from predictor.model_loader import storage
from predictor.model_loader.adapters import load_low_ranks, low_rank_shapes
from predictor.model_loader.binding import bind
from predictor.model_loader.families import Recorded
from predictor.model_loader.matrices import Part, StoredMatrix, check_memory, load_matrices
from predictor.model_loader.tensors import find_tensors
from predictor.ops.interface import Ops
from predictor.ops.program import Program, Value

logger = logging.getLogger("predictor")


class Loaded(NamedTuple):
    program: Program
    taps: list[Value]  # the hidden state after each layer
    description: str  # such as "bfloat16" or "Q4_0 + Q6_K as int8"
    working_type: str  # of the cache and of adapters


def load_weights(
    checkpoint: Checkpoint, recorded: Recorded, ops: Ops, asked: str | None, adapter: Adapter | None = None
) -> Loaded:
    """`asked` is a dtype or a quant_type. Without one, weights keep their stored values where they can."""
    graph, parts = recorded.graph, find_tensors(checkpoint, recorded)
    parts |= {name: Part(*place) for name, place in (adapter.replacements if adapter else {}).items()}
    by_name, asked = _choose_sources(graph, parts, asked)
    # A tied table is held once.
    distinct = {tuple(source.parts.values()): source for source in by_name.values()}
    sources = list(distinct.values())
    # float16 keeps three more bits than bfloat16, and keys, values and adapters don't need the range.
    working_type = "float32" if all(source.format == "float32" for source in sources) else "float16"
    beside = low_rank_shapes(adapter, graph, working_type) if adapter else []
    check_memory(checkpoint.name, [*(source.shape for source in sources), *beside], ops)
    low_ranks = load_low_ranks(adapter, graph, working_type, ops) if adapter else {}
    if not asked:
        _report_conversions(checkpoint.name, sources, ops)
    held = dict(zip(distinct, load_matrices(sources, ops), strict=True))
    matrices = {name: held[tuple(source.parts.values())] for name, source in by_name.items()}
    program, taps = bind(
        graph, ops, matrices, lambda name: parts[name].tensors.read(parts[name].name), low_ranks
    )
    return Loaded(program, taps, asked or _describe(sources), working_type)


def _choose_sources(
    graph: Graph, parts: dict[str, Part], asked: str | None
) -> tuple[dict[str, StoredMatrix], str | None]:
    """The matrices to load, and what is left of `asked`: nothing, if the layers are stored that way.

    They are in the order of use, but for the embedding, which is last since a pass reads little of it.
    """
    matrices, in_layers = [*graph.products, *graph.tables], len(graph.products) - 1
    stored = [{module: parts[f"{module}.weight"] for module in joined.modules} for joined in matrices]
    kinds = [[part.kind for part in own.values()] for own in stored]
    layer_kinds = [kind for own in kinds[:in_layers] for kind in own]
    if asked and storage.is_already(asked, layer_kinds):
        asked = None
    widest = storage.widest_conversion(layer_kinds)
    formats = [storage.choose_format(own, asked, i >= in_layers, widest) for i, own in enumerate(kinds)]
    return {source.joined.name: source for source in map(StoredMatrix, matrices, stored, formats)}, asked


def _describe(sources: Sequence[StoredMatrix]) -> str:
    """Each way that weights are held, the commonest first."""
    counts: Counter[str] = Counter()
    for source in sources:
        for part in source.parts.values():
            label = part.kind if storage.has_kernel(part.kind) else f"{part.kind} as {source.format}"
            counts[label] += math.prod(part.shape)
    return " + ".join(label for label, _ in counts.most_common())


def _report_conversions(name: str, sources: Sequence[StoredMatrix], ops: Ops) -> None:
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
