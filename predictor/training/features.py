"""What a head reads, on the host. predictor/models/draft_head.py works out the same on the device."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from predictor.model_loader.decoder import Decoder
from predictor.models.draft_head import EPSILON


def unit_rms(rows: NDArray[Any]) -> NDArray[Any]:
    scaled: NDArray[Any] = rows / np.sqrt((rows * rows).sum(-1, keepdims=True) / rows.shape[-1] + EPSILON)
    return scaled


def features(hidden: NDArray[Any], tokens: NDArray[Any], target: Decoder) -> NDArray[Any]:
    """[rows, depths, hidden_size] of unit RMS, joined with the next token's embedding."""
    embedded = target.ops.embed(tokens.tolist(), target.embedding).numpy()
    return np.concatenate([hidden.reshape(len(hidden), -1), unit_rms(embedded)], axis=1)
