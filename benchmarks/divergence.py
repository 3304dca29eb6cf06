"""KL divergence from stored float32 logits, computed alike for every engine."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray


def _log_softmax(logits: NDArray[Any]) -> NDArray[Any]:
    shifted = logits.astype(np.float64) - logits.max()
    result: NDArray[Any] = shifted - np.log(np.exp(shifted).sum())
    return result


def divergence(expected: NDArray[Any], found: NDArray[Any]) -> float:
    """KL(expected, found) in nats, of two rows of logits."""
    log_p, log_q = _log_softmax(expected), _log_softmax(found)
    return float((np.exp(log_p) * (log_p - log_q)).sum())


def mean_divergence(reference_file: str, rows: Iterable[NDArray[Any]]) -> float:
    """Over one row of logits a position."""
    pairs = zip(np.load(reference_file, mmap_mode="r"), rows, strict=True)
    return float(np.mean([divergence(*pair) for pair in pairs]))
