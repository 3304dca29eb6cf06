"""Stored blocks as numbers, on the host."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from predictor.ops.formats import BLOCK_FORMATS, LAYOUTS

# Those that the gguf package lacks, or that come from files which don't need it.
_OWN_KINDS = ("Q8_0", "Q4_0", "Q2_0", "Q1_0", "uint4_32", "uint4_128")


def decode(rows: NDArray[np.uint8], kind: str) -> NDArray[np.float32]:
    """[rows, bytes of a row] to [rows, weights of a row]. NotImplementedError if the kind is unknown."""
    with np.errstate(all="ignore"):  # a damaged weight reaches the logits through its scale
        if kind in _OWN_KINDS:
            scales, levels = scales_and_levels(rows, kind)
            return np.asarray(scales.astype(np.float32) * levels).reshape(len(rows), -1)
        import gguf

        return gguf.dequantize(rows, gguf.GGMLQuantizationType[kind])


def scales_and_levels(rows: NDArray[np.uint8], kind: str) -> tuple[NDArray[np.float16], NDArray[np.int8]]:
    """[blocks, 1] and [blocks, weights of a block], for a kind with one scale a block."""
    layout = LAYOUTS[BLOCK_FORMATS[kind]]
    blocks = rows.reshape(-1, layout.block_bytes)
    scales, codes = blocks[:, :2].copy().view("<f2"), blocks[:, layout.field_bytes :]
    levels: NDArray[Any]
    if layout.bits == 4:  # the low nibbles hold the first half of each 32
        runs = codes.reshape(-1, 16)
        zeros = blocks[:, 2:3] if layout.has_offsets else np.uint8(8)
        levels = np.concatenate([runs & 15, runs >> 4], axis=1).reshape(len(blocks), -1) - zeros
    elif layout.bits == 2:
        levels = (codes[..., None] >> np.arange(0, 8, 2, dtype=np.uint8) & 3).reshape(len(blocks), -1) - 1
    else:
        levels = codes if layout.bits == 8 else np.unpackbits(codes, axis=1, bitorder="little") * 2 - 1
    return scales, levels.view(np.int8)


def widen(rows: NDArray[np.uint8], kind: str, format: str) -> NDArray[np.uint8]:
    """Blocks of one scale and few levels, as those of int8 or int4. No value changes."""
    scales, levels = scales_and_levels(rows, kind)
    scales, codes = scales.repeat(levels.shape[1] // 32, axis=0), levels.view(np.uint8).reshape(-1, 32)
    if format == "int4":
        low, high = np.split(codes + 8, 2, axis=1)
        codes = (low | high << 4).astype(np.uint8)
    return np.concatenate([scales.view(np.uint8), codes], axis=1).reshape(len(rows), -1)


def can_widen(kind: str, format: str) -> bool:
    return kind in {"int8": _OWN_KINDS, "int4": ("Q2_0", "Q1_0")}.get(format, ())
