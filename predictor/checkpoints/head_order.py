"""Rows of queries and keys in another order within each head. Their dot products stay the same."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class HeadOrder(NamedTuple):
    sources: tuple[int, ...]  # for each row of a head, the stored row
    end: int  # of the rows that it applies to

    def read(self, read: Callable[[int, int], NDArray[Any]], start: int, stop: int) -> NDArray[Any]:
        """Rows start:stop, all of which exist, from a function that reads stored ones."""
        if start >= min(stop, self.end):
            return read(start, stop)
        rows, size = np.arange(start, stop), len(self.sources)
        stored = np.where(rows < self.end, rows - rows % size + np.array(self.sources)[rows % size], rows)
        first = int(stored.min())
        return np.asarray(read(first, int(stored.max()) + 1)[stored - first])


def rope_order(head_dim: int, pairs: int, is_interleaved: bool) -> tuple[int, ...]:
    """Puts the two values of each pair that RoPE turns half a head apart, as the attention op takes them."""
    turned, rest = range(2 * pairs), range(2 * pairs, head_dim)
    low, high = (turned[::2], turned[1::2]) if is_interleaved else (turned[:pairs], turned[pairs:])
    return (*low, *rest[: len(rest) // 2], *high, *rest[len(rest) // 2 :])
