"""KL divergence from stored float32 logits, computed alike for every engine."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray


def _log_softmax(logits: NDArray[Any]) -> NDArray[Any]:
    shifted = logits.astype(np.float64) - logits.max()
    result: NDArray[Any] = shifted - np.log(np.exp(shifted).sum())
    return result


def mean_divergence(reference_file: str, rows: Iterable[NDArray[Any]]) -> float:
    """The mean of KL(reference, row) in nats, over one row of logits a position."""
    values = []
    for expected, found in zip(np.load(reference_file, mmap_mode="r"), rows, strict=True):
        log_p, log_q = _log_softmax(expected), _log_softmax(found)
        values.append((np.exp(log_p) * (log_p - log_q)).sum())
    return float(np.mean(values))
