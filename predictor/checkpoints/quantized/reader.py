"""A quantized weight's rows, as the blocks that the kernels take or as floats."""

from collections.abc import Callable
from functools import cache, cached_property
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from predictor.checkpoints.files import damaged
from predictor.checkpoints.quantized.packing import AWQ_ORDER, pair_halves, transpose_awq, unpack
from predictor.checkpoints.quantized.stored_weight import BY_INPUT, StoredWeight
from predictor.ops.formats import BLOCK_FORMATS, LAYOUTS

_CHUNK_WEIGHTS = 1 << 19  # few enough to stay in the CPU's cache between passes
_SCALE_ERROR = 2.0**-9  # about what rounding to bfloat16 does to a weight


class Holding(NamedTuple):
    kind: str  # as `TensorSource.dtype` gives it
    rounds_scales: bool = False


class WeightReader:
    """Keeps the scales and zeros, and all the codes where they are stored by input.

    Columns are group by group, which is the inputs' own order unless the weight has an `order`.
    """

    def __init__(self, weight: StoredWeight) -> None:
        self._weight, self._inputs = weight, weight.shape[-1]

    def holding(self) -> Holding:
        weight, scales = self._weight, self._scales
        if not np.isfinite(exact := scales.astype(np.float32)).all():
            raise damaged(weight.scales.file, f"a scale of {weight.name!r:.150} is not finite")
        if weight.layout == "fp8":
            return Holding("FP8")
        is_rounded = False
        if scales.dtype != np.float16:
            with np.errstate(over="ignore"):
                errors, sizes = np.abs(exact.astype(np.float16) - exact), np.abs(exact)
            # Every integer format has float16 scales, so int8 would be no better.
            if (errors > _SCALE_ERROR * np.maximum(sizes, sizes.mean(dtype=np.float64).item())).any():
                return Holding("float32")
            is_rounded = bool(errors.any())
        if weight.bits == 8:
            kinds = ["Q8_0"] if (self._zeros == 128).all() else []
        else:
            kinds = ["uint4_128", "uint4_32"] if 0 <= self._zeros.min() <= self._zeros.max() < 128 else []
        for kind in kinds:
            block = LAYOUTS[BLOCK_FORMATS[kind]].block
            if not self._inputs % block and not weight.tile[1] % block:
                return Holding(kind, is_rounded)
        return Holding(f"uint{weight.bits}")

    def packed(self, rows: range) -> NDArray[np.uint8]:
        """The codes alone, packed along the inputs in their own order."""
        layout, start, stop = self._weight.layout, rows.start, rows.stop
        if layout == "awq":
            words = transpose_awq(self._words[:, start // 8 : -(-stop // 8)])[start % 8 :][: len(rows)]
        elif layout in BY_INPUT:
            words = self._words[:, start:stop].copy().T.copy()  # the first copy lies in the cache
        else:
            words = self._weight.codes.as_matrix().read(start, stop)
        return words.view(np.uint8)

    def blocks(self, rows: range, kind: str) -> NDArray[np.uint8]:
        layout = LAYOUTS[BLOCK_FORMATS[kind]]
        run = np.dtype((np.void, layout.block_bytes - layout.field_bytes))
        fields: list[Any] = [("scale", "<f2"), *[("zero", "u1")] * layout.has_offsets, ("codes", run)]
        blocks = np.empty((len(rows), self._inputs // layout.block), fields)
        groups = np.arange(0, self._inputs, layout.block) // self._weight.tile[1]
        blocks["scale"] = self._of_rows(self._scales, rows).astype(np.float16, copy=False).take(groups, 1)
        if layout.has_offsets:
            blocks["zero"] = self._of_rows(self._zeros, rows).take(groups, 1)

        def fill(part: NDArray[Any], own: range) -> None:
            codes = self._codes(own)
            part["codes"] = (pair_halves(codes) if layout.bits == 4 else codes ^ 128).view(run)

        self._by_chunks(fill, blocks, rows)
        return blocks.view(np.uint8)

    def values(self, rows: range, by_group: bool) -> NDArray[np.float32]:
        """Unless `by_group`, columns are in the inputs' own order."""
        weight, size = self._weight, self._weight.tile[1]
        whole = self._inputs // size
        places = None if by_group or weight.order is None else np.argsort(weight.order)

        def apply(operation: np.ufunc, part: NDArray[Any], grid: NDArray[Any], own: range) -> None:
            numbers = self._of_rows(grid, own).astype(np.float32)
            groups, rest = part[:, : whole * size].reshape(len(own), whole, size), part[:, whole * size :]
            operation(groups, numbers[:, :whole, None], out=groups)
            operation(rest, numbers[:, -1:], out=rest)

        def fill(part: NDArray[Any], own: range) -> None:
            if weight.layout == "fp8":
                _fp8_values().take(self.packed(own), out=part, mode="wrap")  # that mode needs no buffer
            else:
                part[:] = self._codes(own)
                apply(np.subtract, part, self._zeros, own)
            apply(np.multiply, part, self._scales, own)
            if places is not None:
                part[:] = part.take(places, 1)

        values = np.empty((len(rows), self._inputs), np.float32)
        with np.errstate(over="ignore"):  # a damaged scale reaches the logits
            self._by_chunks(fill, values, rows)
        return values

    def _by_chunks(self, fill: Callable[[NDArray[Any], range], None], out: NDArray[Any], rows: range) -> None:
        step = max(_CHUNK_WEIGHTS // self._inputs // 64, 1) * 64
        for first in range(0, len(rows), step):
            fill(out[first : first + step], rows[first : first + step])

    def _codes(self, rows: range) -> NDArray[np.uint8]:
        """Unsigned, a byte each."""
        weight = self._weight
        codes = unpack(self.packed(rows), weight.bits, self._inputs)
        if weight.layout == "int8":
            codes ^= 128
        return codes if weight.order is None else codes.take(weight.order, 1, mode="wrap")

    def _of_rows(self, grid: NDArray[Any], rows: range) -> NDArray[Any]:
        """[tiles down, groups] to [rows, groups]."""
        height = self._weight.tile[0]
        if height == 1:
            return grid[rows.start : rows.stop]
        return np.asarray(grid[np.arange(rows.start, rows.stop) // height])

    @property
    def _groups(self) -> int:
        return -(-self._inputs // self._weight.tile[1])

    @cached_property
    def _words(self) -> NDArray[np.uint32]:
        """Rows are columns here, and one read of all is quicker than one for each input of each slab."""
        return self._weight.codes.read().view(np.uint32)

    @cached_property
    def _scales(self) -> NDArray[Any]:
        """[tiles down, groups]"""
        stored = self._weight.scales.read()
        if self._weight.layout in BY_INPUT:
            return stored.reshape(self._groups, -1).T
        return stored.reshape(-1, self._groups)

    @cached_property
    def _zeros(self) -> NDArray[Any]:
        """The unsigned code that means 0, shaped as the scales."""
        weight, middle = self._weight, np.int16(1 << self._weight.bits - 1)
        if weight.zeros is None:
            return np.broadcast_to(middle, self._scales.shape)
        stored = weight.zeros.read()
        if stored.dtype == np.int8:
            return np.asarray(stored.reshape(-1, self._groups).astype(np.int16) + middle)
        if weight.layout in BY_INPUT:
            return _unpack_zeros(stored.view(np.uint32).reshape(self._groups, -1), weight).T
        matrices = weight.rows // weight.shape[-2]  # each one's are packed along its outputs
        by_group = stored.reshape(matrices, -1, self._groups).swapaxes(1, 2)
        zeros = unpack(by_group.reshape(-1, by_group.shape[2]), weight.bits, len(self._scales) // matrices)
        return zeros.reshape(matrices, self._groups, -1).swapaxes(1, 2).reshape(-1, self._groups)


def _unpack_zeros(words: NDArray[np.uint32], weight: StoredWeight) -> NDArray[np.uint8]:
    """[groups, outputs]. The first GPTQ format stores each less one."""
    if weight.layout == "awq":
        zeros = unpack(words, 4, weight.rows).reshape(-1, 8)
        return zeros.take(np.argsort(AWQ_ORDER), 1).reshape(len(words), -1)
    if weight.layout == "gptq_v2":
        return unpack(words, weight.bits, weight.rows)
    if weight.bits == 3:
        return np.asarray((unpack(words, 3, weight.rows) + 1) & 7, np.uint8)
    # GPTQModel subtracts from the whole word, so a zero of 0 has borrowed from its neighbour.
    ones = np.uint32((2**32 - 1) // (2**weight.bits - 1))
    return unpack(words + ones, weight.bits, weight.rows)


@cache
def _fp8_values() -> NDArray[np.float32]:
    return np.asarray(np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn), np.float32)
