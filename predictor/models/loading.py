"""Picks the code that runs a checkpoint as the target."""

from collections.abc import Mapping
from typing import Any

from predictor.checkpoints.base import Checkpoint
from predictor.checkpoints.checkpoint import open_checkpoint
from predictor.checkpoints.families import is_known
from predictor.models.base import AdapterChoice, Model
from predictor.models.config import parse_config
from predictor.models.decoder import Decoder
from predictor.models.wrapped.families import find_wrapped_family
from predictor.ops.interface import Ops


def open_target(name_or_path: str) -> Checkpoint:
    """Loads no weights. A model that nothing here can run is refused before they are fetched."""
    return open_checkpoint(name_or_path, _check_config)


def load_target(
    checkpoint: Checkpoint, ops: Ops, dtype: str | None, quant_type: str, adapter: AdapterChoice | None
) -> Model:
    if is_known(checkpoint.config):
        return Decoder(checkpoint, ops, dtype, quant_type, adapter)
    from predictor.models.wrapped.model import WrappedModel  # it imports Paddle

    return WrappedModel(checkpoint, ops, dtype, quant_type, adapter)


def _check_config(config: Mapping[str, Any]) -> object:
    return parse_config(config) if is_known(config) else find_wrapped_family(config)
