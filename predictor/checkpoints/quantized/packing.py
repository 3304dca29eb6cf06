"""Codes of a few bits, moved between layouts a word at a time. Packed codes have their low bits first."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)  # the outputs that a word's codes belong to

# By bits: the bytes that hold a whole number of codes, a word with a byte for each, and the steps that spread
# them over it, each a shift and a mask.
_SPREADS: dict[int, tuple[int, Any, tuple[tuple[int, int], ...]]] = {
    2: (1, np.uint32, ((12, 0x000F000F), (6, 0x03030303))),
    3: (3, np.uint64, ((20, 0x00000FFF00000FFF), (10, 0x003F003F003F003F), (5, 0x0707070707070707))),
    4: (1, np.uint16, ((4, 0x0F0F),)),
}


def unpack(packed: NDArray[Any], bits: int, count: int) -> NDArray[np.uint8]:
    """[rows, words] to [rows, count]."""
    stream = np.ascontiguousarray(packed).view(np.uint8)
    if bits == 8:
        return stream[:, :count]
    length, word, steps = _SPREADS[bits]
    if missing := -stream.shape[1] % length:
        stream = np.pad(stream, ((0, 0), (0, missing)))
    words = stream[:, ::length].astype(word)
    for place in range(1, length):
        words |= stream[:, place::length].astype(word) << word(8 * place)
    for shift, mask in steps:
        words |= words << word(shift)
        words &= word(mask)
    return np.asarray(words.view(np.uint8)[:, :count])


def transpose_awq(words: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """[inputs, outputs / 8] to [outputs, inputs / 8], whose words are in plain order."""
    columns = words.shape[1]
    planes = words.reshape(-1, 8, columns).transpose(1, 0, 2).copy()
    # Each 8 inputs' words are a square of codes, which is transposed by swapping ever smaller corners.
    for side, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
        pairs, shift = planes.reshape(4 // side, 2, -1), np.uint32(4 * side)
        changes = pairs[:, 0] >> shift
        changes ^= pairs[:, 1]
        changes &= np.uint32(mask)
        pairs[:, 1] ^= changes
        changes <<= shift
        pairs[:, 0] ^= changes
    rows = np.empty((8 * columns, planes.shape[1]), np.uint32)
    for plane, output in zip(planes, AWQ_ORDER, strict=True):
        rows[output::8] = plane.T
    return rows


def pair_halves(codes: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """[rows, inputs] to [rows, inputs / 2], as in Q4_0: of each 32, code i shares a byte with code i + 16."""
    eights = np.ascontiguousarray(codes).view(np.uint64).reshape(-1, 4)
    paired = np.empty((len(eights), 2), np.uint64)
    for half in range(2):
        np.bitwise_or(eights[:, half], eights[:, 2 + half] << np.uint64(4), out=paired[:, half])
    return paired.view(np.uint8).reshape(len(codes), -1)
