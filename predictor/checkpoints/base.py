"""What every kind of checkpoint offers, whichever files it came from."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from predictor.checkpoints import files

FLOAT_TYPES = ("float32", "bfloat16", "float16")

_SMALL_FILES = (
    files.CONFIG,
    files.GENERATION_CONFIG,
    *files.TOKENIZER_FILES,
    files.MERGES,
    files.ADDED_TOKENS,
    files.TOKENIZER_CONFIG,
    files.SPECIAL_TOKENS,
    files.JINJA_TEMPLATE,
    files.JSON_TEMPLATE,
)


class TensorSource(Protocol):
    """Tensors under transformers' names and in its layout: a linear weight is [outputs, inputs]."""

    def __contains__(self, name: object) -> bool: ...

    def shape(self, name: str) -> tuple[int, ...]: ...

    def dtype(self, name: str) -> str:
        """float32, bfloat16 or float16, or the name of a GGUF block kind, such as Q8_0."""

    def read(self, name: str, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        """Rows start:stop of axis 0, as a C-contiguous float array. Blocks are decoded to float32."""

    def read_blocks(self, name: str, start: int = 0, stop: int | None = None) -> NDArray[np.uint8]:
        """The same rows as they are stored: [rows, bytes of a row]."""

    def fingerprint(self) -> str: ...


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    config: dict[str, Any]  # as in transformers' config.json
    end_token_ids: frozenset[int]
    weights: TensorSource

    def fingerprint(self) -> str:
        """Tells models apart by content, wherever they lie. Large tensors are sampled, not read whole."""
        digest = hashlib.sha256(self.weights.fingerprint().encode())
        for name in _SMALL_FILES:
            path = self.folder / name
            if path.is_file():
                digest.update(name.encode() + hashlib.sha256(path.read_bytes()).digest())
        return digest.hexdigest()
