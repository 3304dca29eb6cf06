"""An adapter's matrices in safetensors files."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from predictor.checkpoints.lora import Factor
from predictor.checkpoints.weights import SafetensorsWeights


def read_factors(paths: Sequence[Path]) -> dict[str, Factor]:
    tensors, factors = SafetensorsWeights(paths), {}
    for path in paths:
        with safe_open(str(path), framework="np") as reader:
            names = reader.keys()
            for name in names:
                is_bits = reader.get_slice(name).get_dtype() == "U16"
                read = partial(_read_bfloat16, path, name) if is_bits else partial(tensors.read, name)
                factors[name] = Factor(tensors.shape(name), read)
    return factors


def _read_bfloat16(path: Path, name: str) -> NDArray[Any]:
    """Paddle hands bfloat16 to numpy as uint16."""
    with safe_open(str(path), framework="np") as reader:
        return np.asarray(reader.get_tensor(name).view(ml_dtypes.bfloat16))
