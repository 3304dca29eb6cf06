"""A quantized weight's tensors, held against the schemes of its config."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from predictor.checkpoints.base import FLOAT_TYPES
from predictor.checkpoints.files import damaged
from predictor.checkpoints.quantized.settings import KEY, Layout, Scheme
from predictor.checkpoints.stored_array import StoredArray
from predictor.errors import PredictorError

BY_INPUT = ("awq", "gptq", "gptq_v2")  # the layouts whose tensors have the outputs as their last axis

_SCALE_TYPES = (*FLOAT_TYPES, "float8_e8m0fnu")
_INDEX_TYPES = ("int32", "int64")
_CODE_TYPES = {"int8": "int8", "fp8": "float8_e4m3fn"}  # the other layouts pack theirs into int32


@dataclass(frozen=True, eq=False)
class StoredWeight:
    """A value is scale * (code - zero)."""

    name: str  # of its codes
    layout: Layout
    bits: int
    shape: tuple[int, ...]  # [outputs, inputs], or a stack of those
    tile: tuple[int, int]  # the outputs and inputs that share a scale. The last ones may be partial
    codes: StoredArray
    scales: StoredArray
    zeros: StoredArray | None
    order: NDArray[np.int32] | None  # the inputs, group by group, if the groups are scattered

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])


def find_weight(
    names: Mapping[str, str], stored: Mapping[str, StoredArray], schemes: Collection[Scheme]
) -> StoredWeight:
    """`names` are those of its tensors, by role."""
    arrays = {role: stored[name] for role, name in names.items()}
    fitting = {scheme: shape for scheme in schemes if (shape := _fit(scheme, arrays))}
    readings = {(own.layout, own.bits, shape, _tile(own, shape)) for own, shape in fitting.items()}
    if len(readings) != 1:
        found = ", ".join(
            f"{names[role].rpartition('.')[2]} {array.dtype.name} {list(array.shape)}"
            for role, array in arrays.items()
        )
        count = "several" if readings else "none"
        raise PredictorError(
            f"{names['codes']!r:.150} in {arrays['codes'].file} fits {count} of the schemes in {KEY}, with "
            f"{found!r:.300}; use the config.json that came with these weights, or another copy of the model"
        )
    layout, bits, shape, tile = readings.pop()
    order = None
    if "groups" in arrays:
        is_needed = all(scheme.needs_groups for scheme in fitting)
        order = _read_order(names["groups"], arrays["groups"], tile[1], is_needed)
    tensors = arrays["codes"], arrays["scales"], arrays.get("zeros")
    return StoredWeight(names["codes"], layout, bits, shape, tile, *tensors, order)


def _tile(scheme: Scheme, shape: tuple[int, ...]) -> tuple[int, int]:
    return min(scheme.tile[0], shape[-2]), min(scheme.tile[1], shape[-1])


def _fit(scheme: Scheme, arrays: Mapping[str, StoredArray]) -> tuple[int, ...] | None:
    """The weight's shape, if all its tensors are as this scheme stores them."""
    codes, zeros = arrays["codes"], arrays.get("zeros")
    is_matrix = len(codes.shape) == 2 or (len(codes.shape) == 3 and scheme.layout not in BY_INPUT)
    if not is_matrix or codes.column_major or "scales" not in arrays or (scheme.needs_zeros and not zeros):
        return None
    shape = _shape(scheme, arrays)
    if len(shape) != len(codes.shape) or min(shape) < 1:
        return None
    (*stack, outputs, inputs), tile = shape, _tile(scheme, shape)
    bands, groups = -(-outputs // tile[0]), -(-inputs // tile[1])
    if (stack and outputs % tile[0]) or (scheme.needs_groups and groups > 1 and "groups" not in arrays):
        return None

    def words(count: int) -> int:
        return -(-count * scheme.bits // 32)

    wanted: dict[str, tuple[Collection[str], tuple[int, ...]]] = {
        "groups": (_INDEX_TYPES, (inputs,)),
        "shape": (_INDEX_TYPES, (len(shape),)),
    }
    packed: tuple[int, ...]
    if scheme.layout in BY_INPUT:
        packed = (inputs, words(outputs)) if scheme.layout == "awq" else (words(inputs), outputs)
        wanted["scales"] = (_SCALE_TYPES, (groups, outputs))
        wanted["zeros"] = (["int32"], (groups, words(outputs)))
    else:
        packed = (*stack, outputs, words(inputs)) if scheme.layout == "packed" else shape
        wanted["scales"] = (_SCALE_TYPES, (*stack, bands, groups))
        if scheme.layout == "packed" and zeros and zeros.dtype == np.int32:
            wanted["zeros"] = (["int32"], (*stack, words(bands), groups))
        elif scheme.layout != "fp8":
            wanted["zeros"] = (["int8"], (*stack, bands, groups))
    wanted["codes"] = ([_CODE_TYPES.get(scheme.layout, "int32")], packed)
    if codes.shape != packed or (scheme.layout == "awq" and inputs % 8):  # it is transposed in squares of 8
        return None
    for role, array in arrays.items():
        types, sizes = wanted.get(role, ((), ()))
        if array.dtype.name not in types or _squeezed(array.shape) != _squeezed(sizes):
            return None
    return shape


def _shape(scheme: Scheme, arrays: Mapping[str, StoredArray]) -> tuple[int, ...]:
    """As the codes imply it, unless another tensor tells how much of their last word is padding."""
    stored, groups, shape = arrays["codes"].shape, arrays.get("groups"), arrays.get("shape")
    if scheme.layout == "awq":
        return 8 * stored[1], stored[0]
    if scheme.layout in BY_INPUT:
        return stored[1], math.prod(groups.shape) if groups else stored[0] * 32 // scheme.bits
    if scheme.layout != "packed":
        return stored
    if shape and shape.shape == (len(stored),) and shape.dtype.name in _INDEX_TYPES:
        return tuple(shape.read().tolist())
    return (*stored[:-1], stored[-1] * 32 // scheme.bits)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    """Files differ on which axes of one they keep."""
    return [size for size in shape if size != 1]


def _read_order(name: str, array: StoredArray, size: int, is_needed: bool) -> NDArray[np.int32] | None:
    groups: NDArray[Any] = array.read().ravel()
    in_order = np.arange(len(groups)) // size
    is_blank = groups[0] in (0, -1) and (groups == groups[0]).all()  # as some quantizers leave it
    if np.array_equal(groups, in_order) or (is_blank and (not is_needed or size == len(groups))):
        return None
    order = np.argsort(groups, kind="stable")
    if not np.array_equal(groups[order], in_order):
        raise damaged(array.file, f"{name!r:.150} does not put {size} inputs in each group")
    return order.astype(np.int32)
