"""Which format holds each matrix, given how its parts are stored and what the user asked for."""

from collections import Counter
from collections.abc import Collection, Iterable

from predictor.checkpoints.base import FLOAT_TYPES
from predictor.model_loader.gguf_blocks import BLOCK_FORMATS
from predictor.ops.operands import FORMAT_BITS

# The format of the layers, then of the output layer and embedding, whose errors reach the logits directly.
QUANTIZED_FORMATS = {"weight_only_int8": ("int8", "int8"), "weight_only_int4": ("int4", "int6")}

# A GGUF kind without a kernel takes the narrowest format that adds under 15% to its own rounding error.
_CONVERSIONS = {"int4": ("Q2_", "Q3_", "IQ1", "IQ2"), "int6": ("Q4_", "Q5_", "IQ", "TQ", "MXFP4", "NVFP4")}


def has_kernel(kind: str) -> bool:
    return kind in FLOAT_TYPES or kind in BLOCK_FORMATS


def _own_format(kind: str, widest: str) -> str:
    if has_kernel(kind):
        return BLOCK_FORMATS.get(kind, kind)
    return next((format for format, starts in _CONVERSIONS.items() if kind.startswith(starts)), widest)


def widest_conversion(layer_kinds: Iterable[str]) -> str:
    """A few Q6_K tensors in a coarser file take six bits: the rest of the file errs several times more."""
    ((commonest, _),) = Counter(layer_kinds).most_common(1)
    return "int6" if FORMAT_BITS[_own_format(commonest, "int8")] <= 6 else "int8"


def choose_format(kinds: Collection[str], asked: str | None, is_table: bool, widest_converted: str) -> str:
    """For a matrix with parts of these kinds. `asked` is a dtype, a quant_type or None."""
    if asked in QUANTIZED_FORMATS:
        format = QUANTIZED_FORMATS[asked][is_table]
        # Six bits would add nothing to a table that is stored in four or fewer.
        return "int4" if format == "int6" and set(kinds) <= {"Q1_0", "Q4_0"} else format
    if asked:
        return asked
    formats = {_own_format(kind, widest_converted) for kind in kinds}
    if len(formats) == 1:
        return formats.pop()
    if formats & set(FLOAT_TYPES):
        return "float32"  # the only format that holds the values of every other
    widest = max(formats, key=FORMAT_BITS.__getitem__)
    return "int8" if widest == "int6" and keeps_blocks(kinds, "int8") else widest


def keeps_blocks(kinds: Collection[str], format: str) -> bool:
    """Whether a matrix is filled with GGUF blocks, not floats, so that stored blocks keep their values."""
    fitting = [fits(kind, format) for kind in kinds]
    return any(fitting) if format == "int8" else all(fitting)


def fits(kind: str, format: str) -> bool:
    """Whether blocks of this kind are blocks of the format, or widen to them."""
    own = BLOCK_FORMATS.get(kind)
    return own is not None and format in BLOCK_FORMATS.values() and FORMAT_BITS[own] <= FORMAT_BITS[format]


def is_already(asked: str, layer_kinds: Iterable[str]) -> bool:
    """Whether the layers are stored as a quant_type would store them."""
    return asked in QUANTIZED_FORMATS and all(
        BLOCK_FORMATS.get(kind) == QUANTIZED_FORMATS[asked][0] for kind in layer_kinds
    )
