"""A GGUF file's metadata and tensors, under the file's own names.

Importing this module needs the `gguf` package, so import it where a GGUF file is met.
"""

import hashlib
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from predictor.checkpoints.files import damaged
from predictor.checkpoints.fingerprint import weights_fingerprint
from predictor.checkpoints.gguf.header import LONG_TERNARY, Header, StoredTensor, read_header
from predictor.errors import PredictorError
from predictor.ops.blocks import decode

FLOAT_KINDS: dict[str, np.dtype[Any]] = {
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
}
_PART_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)


def part_names(name: str) -> list[str]:
    """Every part of a split file, in order, from the name of any one. Otherwise just the name."""
    match = _PART_NAME.fullmatch(name)
    if not match or not 1 <= int(match[2]) <= int(match[3]):
        return [name]
    return [f"{match[1]}-{index + 1:05}-of-{match[3]}{match[4]}" for index in range(int(match[3]))]


class GgufFile:
    """One file, or all parts of a split one. Nothing stays open or mapped between calls."""

    def __init__(self, path: Path | str, read_header: Callable[[Path], Header] = read_header) -> None:
        self.path = Path(path)
        self._parts = _read_parts(self.path, read_header)
        self.paths = list(self._parts)
        self.metadata: dict[str, Any] = next(iter(self._parts.values())).metadata
        self._tensors = {name: t for part in self._parts.values() for name, t in part.tensors.items()}
        self.names = list(self._tensors)
        counts = [sum(len(part.tensors) for part in self._parts.values())]
        counts += [self.metadata.get("split.tensors.count", len(self.names))]
        if counts != [len(self.names)] * 2:
            raise damaged(self.path, "its parts do not hold each tensor once")

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def shape(self, name: str) -> tuple[int, ...]:
        """In numpy's order: a linear weight is [outputs, inputs]."""
        return self._find(name).shape

    def kind(self, name: str) -> str:
        """GGUF's name for how the tensor is stored: F32, BF16, Q8_0, Q4_K and so on."""
        return self._find(name).kind.replace(LONG_TERNARY, "Q2_0")

    def read(self, name: str, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        """As TensorSource.read."""
        tensor = self._find(name)
        if len(tensor.shape) == 1:  # a block spans several of these rows
            return self._decode(self.read_blocks(name), name)[0, start:stop]
        return self._decode(self.read_blocks(name, start, stop), name)

    def read_blocks(self, name: str, start: int = 0, stop: int | None = None) -> NDArray[np.uint8]:
        """The same rows as they are stored: [rows, bytes of a row]."""
        tensor = self._find(name)
        count = math.prod(tensor.shape[:-1])
        rows, row_bytes = range(count)[start:stop], tensor.size // count
        data = tensor.data.read(rows.start * row_bytes, rows.stop * row_bytes)
        if tensor.kind == LONG_TERNARY:  # each half of a block gets its scale
            return data.reshape(-1, 34)[:, np.r_[:18, :2, 18:34]].reshape(len(rows), row_bytes // 34 * 36)
        return data.reshape(len(rows), row_bytes)

    def fingerprint(self) -> str:
        """The headers count whole, since they hold the config and the tokenizer."""
        arrays = {name: tensor.data for name, tensor in self._tensors.items()}
        digest = hashlib.sha256(weights_fingerprint(arrays).encode())
        for path, part in self._parts.items():
            with path.open("rb") as file:
                digest.update(file.read(part.size))
        return digest.hexdigest()

    def _decode(self, blocks: NDArray[np.uint8], name: str) -> NDArray[Any]:
        """[rows, bytes of a row] to [rows, weights of a row]."""
        tensor, kind = self._find(name), self.kind(name)
        if kind in FLOAT_KINDS:
            return blocks.view(FLOAT_KINDS[kind])
        if not len(blocks):
            return np.empty((0, tensor.shape[-1]), np.float32)
        try:
            return decode(blocks, kind)
        except NotImplementedError as error:
            raise PredictorError(
                f"{name} in {tensor.path} is stored as {kind}, which the gguf package cannot decode; "
                "use another quantization of the model, such as Q8_0 or Q4_0"
            ) from error

    def _find(self, name: str) -> StoredTensor:
        if name not in self._tensors:
            raise PredictorError(f"{self.path} has no tensor {name}; download it again")
        return self._tensors[name]


def _read_parts(path: Path, read_header: Callable[[Path], Header]) -> dict[Path, Header]:
    given = read_header(path)
    count = given.metadata.get("split.count", 1)
    if count in (0, 1):  # merging the parts leaves 0
        return {path: given}
    paths = [path.with_name(name) for name in part_names(path.name)]
    if len(paths) != count:
        raise PredictorError(
            f"{path} is one of {count!r:.20} parts, but its name does not say so; "
            "give the parts their original names, such as model-00001-of-00002.gguf"
        )
    parts = {part: given if part == path else read_header(part) for part in paths}
    for index, (part, header) in enumerate(parts.items()):
        if (header.metadata.get("split.no"), header.metadata.get("split.count")) != (index, count):
            raise damaged(part, f"it is not part {index + 1} of {count}")
    return parts
