"""Keeps a PaddleNLP network's past keys and values in our paged cache, one row for each slot."""

import ctypes
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from predictor.ops.framework import paddle, share
from predictor.ops.operands import Cache, CacheShape, Tensor


class _Part(NamedTuple):
    """One tensor of the past, such as a layer's keys."""

    columns: slice  # of a slot's row
    time_axis: int
    token_shape: tuple[int, ...]  # the other axes


class PastLayout:
    """Families nest and order their pasts differently, so the layout is read off two that were computed."""

    def __init__(self, shorter: Any, longer: Any) -> None:
        self._nesting = shorter
        self._parts: list[_Part] = []
        self._width = 0
        for short, long in zip(paddle.utils.flatten(shorter), paddle.utils.flatten(longer), strict=True):
            (axis,) = np.flatnonzero(np.array(list(short.shape)) != list(long.shape))
            shape = tuple(size for index, size in enumerate(short.shape) if index != axis)
            start, self._width = self._width, self._width + math.prod(shape)
            self._parts.append(_Part(slice(start, self._width), int(axis), shape))

    def cache_shape(self, block_size: int) -> CacheShape:
        """A slot holds a key and a value for each head, so each is half of its row."""
        return CacheShape(1, 1, -(-self._width // 2), block_size, "float32")

    def gather(self, cache: Cache, slots: NDArray[Any]) -> Any:
        """The past that these slots hold."""
        rows, tensors = _slot_rows(cache), []
        for part in self._parts:
            values = rows[slots, part.columns].reshape(len(slots), *part.token_shape)
            tensors.append(share(np.ascontiguousarray(np.moveaxis(values, 0, part.time_axis))))
        return paddle.utils.pack_sequence_as(self._nesting, tensors)

    def store(self, cache: Cache, slots: NDArray[Any], past: Any) -> None:
        """Writes the last tokens of a past into these slots."""
        rows = _slot_rows(cache)
        for part, tensor in zip(self._parts, paddle.utils.flatten(past), strict=True):
            length = tensor.shape[part.time_axis]
            newest = paddle.slice(tensor, [part.time_axis], [length - len(slots)], [length]).numpy()
            rows[slots, part.columns] = np.moveaxis(newest, part.time_axis, 0).reshape(len(slots), -1)


def _slot_rows(cache: Cache) -> NDArray[np.float32]:
    """The cache's memory as [slots, at least a row's width]. No op reads it, so the layout is ours."""
    tensor: Tensor = cache.data[0] if isinstance(cache.data, list) else cache.data
    count, width = math.prod(tensor.shape), 2 * cache.shape.head_dim
    memory = np.asarray((ctypes.c_float * count).from_address(tensor.data_ptr()), np.float32)
    return memory[: count - count % width].reshape(-1, width)
