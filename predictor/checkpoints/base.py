"""What every kind of checkpoint offers, whichever files it came from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from predictor.checkpoints.fingerprint import folder_fingerprint
from predictor.checkpoints.generation import folder_sampling
from predictor.checkpoints.stored_array import StoredArray
from predictor.errors import PredictorError

FLOAT_TYPES = ("float32", "bfloat16", "float16")
EMBEDDING, OUTPUT = "model.embed_tokens", "lm_head"  # transformers' names for the two tables


class TensorSource(Protocol):
    """Tensors under transformers' names and in its layout: a linear weight is [outputs, inputs]."""

    def __contains__(self, name: object) -> bool: ...

    def __iter__(self) -> Iterator[str]: ...

    def stored_name(self, name: str) -> str:
        """What the file calls it, for messages."""

    def shape(self, name: str) -> tuple[int, ...]: ...

    def dtype(self, name: str) -> str:
        """float32, bfloat16 or float16, or the name of a kind of block, such as Q8_0."""

    def read(self, name: str, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        """Rows start:stop, as a C-contiguous float array. Blocks are decoded to float32.

        The rows of a stack of matrices count on from one to the next.
        """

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
    weight_files: Sequence[Path]
    tokenizer_class: str | None = field(default=None, kw_only=True)  # its family's, if no file names one

    def fingerprint(self) -> str:
        return folder_fingerprint(self.folder, self.weights.fingerprint())

    def sampling(self) -> dict[str, Any]:
        """The model's own settings, as checked fields of GenerationSettings."""
        return folder_sampling(self.folder)


def float_type(name: str, array: StoredArray) -> str:
    """One of FLOAT_TYPES. A weight of any other type is refused."""
    if array.dtype.name not in FLOAT_TYPES:
        raise unsupported_type(name, array.file, array.dtype.name)
    return array.dtype.name


def unsupported_type(name: str, file: Path, stored_as: str) -> PredictorError:
    return PredictorError(
        f"{name:.200} in {file} is stored as {stored_as}, which is not supported; "
        "use float32, bfloat16 or float16 weights"
    )
