"""A model in a GGUF file."""

from collections.abc import Callable
from typing import Any

from predictor.checkpoints import files
from predictor.checkpoints.base import Checkpoint


def open_gguf(name: str, check_config: Callable[[dict[str, Any]], object]) -> Checkpoint:
    raise files.lacks_file(name, files.WEIGHTS, [name])
