"""GGUF blocks of one kind as blocks of a wider one, for a matrix whose parts differ."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from predictor.ops.operands import GGUF_BLOCKS, GROUP, SIGN_GROUP

# Each block is a float16 scale and then its levels.
BLOCK_FORMATS = {"Q1_0": "int1", "Q4_0": "int4", "Q8_0": "int8"}


def widen(blocks: NDArray[np.uint8], kind: str, format: str) -> NDArray[np.uint8]:
    """[rows, bytes of a row] of `kind`, as the blocks of a format that is no narrower. No value changes."""
    own = BLOCK_FORMATS[kind]
    if own == format:
        return blocks
    each = blocks.reshape(-1, GGUF_BLOCKS[own][1])
    scales, codes = each[:, :2], each[:, 2:]
    if own == "int1":
        levels = np.unpackbits(codes, axis=1, bitorder="little").astype(np.int8) * 2 - 1
        scales = scales.repeat(SIGN_GROUP // GROUP, axis=0)
    else:  # the low nibbles hold the first half of the block
        levels = np.concatenate([codes & 15, codes >> 4], axis=1).astype(np.int8) - 8
    return _encode(scales, levels.reshape(-1, GROUP), format).reshape(len(blocks), -1)


def round_to_int8(rows: NDArray[Any]) -> NDArray[np.uint8]:
    """Float rows as Q8_0 blocks."""
    groups = rows.astype(np.float32).reshape(-1, GROUP)
    with np.errstate(all="ignore"):  # a damaged weight reaches the logits through its scale
        scales = (np.abs(groups).max(axis=1, keepdims=True) / 127).astype(np.float16)
        levels = np.nan_to_num(groups / scales).round().clip(-127, 127).astype(np.int8)
    return _encode(scales.view(np.uint8), levels, "int8").reshape(len(rows), -1)


def _encode(scales: NDArray[np.uint8], levels: NDArray[Any], format: str) -> NDArray[np.uint8]:
    codes = levels.view(np.uint8)
    if format == "int4":
        low, high = np.split(codes + 8, 2, axis=1)
        codes = (low | high << 4).astype(np.uint8)
    return np.concatenate([scales, codes], axis=1)
