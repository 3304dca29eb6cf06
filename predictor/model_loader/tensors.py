"""Holds a checkpoint's tensors against those that its family's program reads: no fewer, and no more."""

import re
from collections.abc import Iterable

from predictor.checkpoints.base import Checkpoint
from predictor.checkpoints.gguf.checkpoint import GgufCheckpoint
from predictor.checkpoints.renamed import STACKED_EXPERTS
from predictor.errors import PredictorError
from predictor.model_loader.families import Recorded
from predictor.model_loader.matrices import Part

# What a checkpoint of any family may hold that has no part in its next token.
_UNUSED = (
    r".*\.rotary_emb\.\w*(inv_freq|cos_cached|sin_cached)",  # buffers
    r".*\.(masked_bias|_extra_state)",
    r"(model\.)?mtp[._].*",  # layers for multi-token prediction
    r"(model\.)?(visual|vision_tower|vision_model|multi_modal_projector|connector)\..*",
    r"(model\.)?image_newline",
    r"v_head\..*",  # the value head of reinforcement learning
)


def find_tensors(checkpoint: Checkpoint, recorded: Recorded) -> dict[str, Part]:
    """Where each tensor is read from. Reads none."""
    (family, config, graph), tensors = recorded, checkpoint.weights
    shapes = graph.tensor_shapes()
    parts = {name: Part(tensors, name) for name in shapes}
    if config.tied_embeddings:  # stored once, under either name
        embedding, output = f"{graph.tables[0].name}.weight", f"{graph.products[-1].name}.weight"
        stored = output if output in tensors and embedding not in tensors else embedding
        parts[embedding] = parts[output] = parts[stored]
    settings, mend = "config.json", "use the config.json that came with these weights"
    if isinstance(checkpoint, GgufCheckpoint):
        settings, mend = "the file's metadata", "convert or download it again"
    for name, part in parts.items():
        if squeezed(part.shape) != squeezed(shapes[name]):
            raise PredictorError(
                f"{tensors.stored_name(part.name)} in {checkpoint.name} has shape {list(part.shape)}, but "
                f"{settings} implies {list(shapes[name])}; {mend}"
            )
    for name in _unplaced(recorded, tensors):
        raise PredictorError(
            f"{checkpoint.name} has the tensor {tensors.stored_name(name)!r:.100}, which {settings} "
            f"has no place for in a {family.name} model; {mend}, or a model without it"
        )
    return parts


def check_names(recorded: Recorded, names: Iterable[str]) -> None:
    """For weights that are not downloaded yet. The names are transformers'."""
    renamed = (recorded.family.rename(name) for name in names)
    for name in _unplaced(recorded, (name for name in renamed if not STACKED_EXPERTS.fullmatch(name))):
        raise PredictorError(
            f"the weights have the tensor {name!r:.100}, which config.json has no place for in a "
            f"{recorded.family.name} model; use a model without it"
        )


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Files differ on whether a single row is a matrix, and whether a kernel has an axis of one input."""
    if len(shape) == 3 and shape[1] == 1:
        return shape[0], shape[2]
    return shape[1:] if len(shape) == 2 and shape[0] == 1 else shape


def unused_tensors(recorded: Recorded) -> re.Pattern[str]:
    family, config, _ = recorded
    # Some checkpoints number their MTP layers on from the last of the model's own.
    mtp_layers = range(config.size("num_nextn_predict_layers", 0, least=0, most=64))
    after_the_last = (rf"model\.layers\.{config.num_layers + number}\..*" for number in mtp_layers)
    return re.compile("|".join([*_UNUSED, *after_the_last, *family.unused]))


def _unplaced(recorded: Recorded, names: Iterable[str]) -> list[str]:
    shapes, unused = recorded.graph.tensor_shapes(), unused_tensors(recorded)
    return [name for name in names if name not in shapes and not unused.fullmatch(name)]
