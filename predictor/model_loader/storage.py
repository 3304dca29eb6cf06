"""Which format holds each matrix, given how its parts are stored and what the user asked for."""

from collections.abc import Collection, Iterable

from predictor.checkpoints.base import FLOAT_TYPES
from predictor.ops import blocks
from predictor.ops.formats import BLOCK_FORMATS

# The format of the layers, then of the output layer and embedding, whose errors reach the logits directly.
QUANTIZED_FORMATS = {"weight_only_int8": ("int8", "int8"), "weight_only_int4": ("int4", "int6")}


def own_format(kind: str) -> str | None:
    """The one that holds this kind's stored values, if any does."""
    return kind if kind in FLOAT_TYPES else BLOCK_FORMATS.get(kind)


def choose_format(kinds: Collection[str], asked: str | None, is_table: bool = False) -> str:
    """For a matrix with parts of these kinds. `asked` is a dtype, a quant_type or None."""
    if asked in QUANTIZED_FORMATS:
        format = QUANTIZED_FORMATS[asked][is_table]
        # Six bits would add nothing to a table that fits four.
        return "int4" if format == "int6" and keeps_blocks(kinds, "int4") else format
    if asked:
        return asked
    formats = {own_format(kind) or "int8" for kind in kinds}
    if len(formats) == 1:
        return formats.pop()
    return (
        "float32" if formats & set(FLOAT_TYPES) else "int8"
    )  # only experts are held together when they differ


def keeps_blocks(kinds: Collection[str], format: str) -> bool:
    """Whether a matrix is filled with blocks, not floats, so that stored ones keep their values."""
    return all(BLOCK_FORMATS.get(kind) == format or blocks.can_widen(kind, format) for kind in kinds)


def is_already(asked: str, layer_kinds: Iterable[str]) -> bool:
    """Whether the layers are stored as a quant_type would store them."""
    return asked in QUANTIZED_FORMATS and all(
        BLOCK_FORMATS.get(kind) == QUANTIZED_FORMATS[asked][0] for kind in layer_kinds
    )
