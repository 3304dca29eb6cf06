"""Random weights, drawn as the blocks that hold them. Quantizing floats would take many times as long."""

import gguf
import numpy as np
from numpy.typing import NDArray

from predictor.ops.blocks import decode

_SAMPLE = 256  # blocks, whose spread stands for that of all


def stored_shape(kind: str, outputs: int, inputs: int) -> tuple[int, int]:
    """[rows, bytes of a row]."""
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    return outputs, inputs // weights * size


def random_rows(
    kind: str, outputs: int, inputs: int, spread: float, rng: np.random.Generator
) -> NDArray[np.uint8]:
    """Weights around 0 with about that standard deviation, as [rows, bytes of a row]."""
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    scale = spread / decode(_blocks(kind, _SAMPLE, size, 1.0, rng), kind).std()
    return _blocks(kind, outputs * inputs // weights, size, scale, rng).reshape(outputs, -1)


def _blocks(kind: str, count: int, size: int, scale: float, rng: np.random.Generator) -> NDArray[np.uint8]:
    words = rng.bit_generator.random_raw(-(-count * size // 8))
    blocks = words.view(np.uint8)[: count * size].reshape(count, size)
    scales, halves = scale * (0.75 + 0.5 * rng.random(count, np.float32)), blocks.view(np.float16)
    halves[:, -1 if kind == "Q6_K" else 0] = scales
    if kind == "Q4_K":  # d s q - dmin m is centred if m = s and dmin = 7.5 d
        halves[:, 1] = 7.5 * halves[:, 0]
        blocks[:, 8:12] = blocks[:, 4:8]
        blocks[:, 12:16] = (blocks[:, 12:16] & 15) * 17
    return blocks
