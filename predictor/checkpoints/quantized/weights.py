"""A quantized checkpoint's tensors, with each quantized weight as one tensor under its usual name."""

import hashlib
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from predictor.checkpoints import files
from predictor.checkpoints.base import TensorSource
from predictor.checkpoints.quantized.names import (
    INPUT_ORDER,
    SORTED_WEIGHT,
    quantized_weights,
    unquantized_names,
)
from predictor.checkpoints.quantized.reader import Holding, WeightReader
from predictor.checkpoints.quantized.settings import KEY, Quantization, read_quantization
from predictor.checkpoints.quantized.stored_weight import StoredWeight, find_weight
from predictor.checkpoints.safetensors import SafetensorsWeights
from predictor.errors import PredictorError
from predictor.ops.formats import BLOCK_FORMATS

logger = logging.getLogger("predictor")

_OPEN_READERS = 2  # a gated matrix reads two weights by turns


def open_safetensors(
    paths: Sequence[Path], config: Mapping[str, Any], transposed: str | None
) -> TensorSource:
    plain = SafetensorsWeights(paths, transposed)
    if quantization := read_quantization(config):
        return QuantizedWeights(plain, quantization, config[KEY])
    if name := next((name for name in plain if name.endswith((".qweight", ".weight_packed"))), None):
        raise PredictorError(
            f"{name!r:.150} in {plain.stored[name].file} is quantized, but {files.CONFIG} has no {KEY}; "
            f"use the {files.CONFIG} or {files.QUANTIZATION_CONFIGS[0]} that came with these weights"
        )
    return plain


class QuantizedWeights:
    """A TensorSource. Blocks can't hold scattered groups, so such a weight also has a SORTED_WEIGHT."""

    def __init__(self, plain: SafetensorsWeights, quantization: Quantization, settings: object) -> None:
        self._plain, self._settings = plain, settings
        self._weights = {
            name: find_weight(roles, plain.stored, quantization.schemes)
            for name, roles in quantized_weights(plain.stored).items()
        }
        self._names: dict[str, None] = {}
        for name in unquantized_names(plain.stored):
            if name in self._names:
                raise PredictorError(
                    f"{name!r:.150} in {plain.stored[name].file} is also stored quantized; "
                    "remove the files of one of the two models"
                )
            self._names[name] = None
        self._orders: dict[str, NDArray[np.int32]] = {}
        self._sorted: set[str] = set()
        for name, weight in list(self._weights.items()):
            if weight.order is not None and name.endswith(".weight"):
                by_group, order = (name.removesuffix("weight") + end for end in (SORTED_WEIGHT, INPUT_ORDER))
                self._weights[by_group], self._orders[order] = weight, weight.order
                self._sorted.add(by_group)
                self._names |= {by_group: None, order: None}
        self._holdings: dict[StoredWeight, Holding] = {}
        self._readers: dict[StoredWeight, WeightReader] = {}
        self._has_warned = False

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def stored_name(self, name: str) -> str:
        return self._weights[name].name if name in self._weights else name

    def shape(self, name: str) -> tuple[int, ...]:
        if name in self._orders:
            return self._orders[name].shape
        return self._weights[name].shape if name in self._weights else self._plain.shape(name)

    def dtype(self, name: str) -> str:
        if name not in self._weights:
            return "float32" if name in self._orders else self._plain.dtype(name)
        weight = self._weights[name]
        kind = self._holding(weight).kind
        is_scattered = weight.order is not None and name not in self._sorted
        return f"scattered {kind}" if is_scattered and kind in BLOCK_FORMATS else kind

    def read(self, name: str, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        if name in self._orders:
            return self._orders[name][start:stop].astype(np.float32)
        if name not in self._weights:
            return self._plain.read(name, start, stop)
        reader, rows = self._open(self._weights[name], start, stop)
        return reader.values(rows, by_group=name in self._sorted)

    def read_blocks(self, name: str, start: int = 0, stop: int | None = None) -> NDArray[np.uint8]:
        if name not in self._weights or (kind := self.dtype(name)) == "float32":
            return self.read(name, start, stop).view(np.uint8)
        weight = self._weights[name]
        reader, rows = self._open(weight, start, stop)
        if kind not in BLOCK_FORMATS:
            return reader.packed(rows)
        if self._holding(weight).rounds_scales and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "rounding scales to float16, first those of %s; dtype float32 keeps them exactly", weight.name
            )
        return reader.blocks(rows, kind)

    def fingerprint(self) -> str:
        """The settings may come from a file that the folder's fingerprint leaves out."""
        both = json.dumps([self._plain.fingerprint(), self._settings], sort_keys=True)
        return hashlib.sha256(both.encode()).hexdigest()

    def _holding(self, weight: StoredWeight) -> Holding:
        if weight not in self._holdings:
            self._holdings[weight] = WeightReader(weight).holding()
        return self._holdings[weight]

    def _open(self, weight: StoredWeight, start: int, stop: int | None) -> tuple[WeightReader, range]:
        """A reader is kept until its last row is asked for, so none is left once a model is loaded."""
        reader, rows = self._readers.pop(weight, None) or WeightReader(weight), range(weight.rows)[start:stop]
        if rows.stop < weight.rows:
            self._readers = dict([*self._readers.items(), (weight, reader)][-_OPEN_READERS:])
        return reader, rows
