"""Picks the code that runs a checkpoint as the target."""

from predictor.checkpoints.base import Checkpoint
from predictor.checkpoints.checkpoint import open_checkpoint
from predictor.models.base import AdapterChoice, Model
from predictor.models.config import parse_config
from predictor.models.decoder import Decoder
from predictor.ops.interface import Ops


def open_target(name_or_path: str) -> Checkpoint:
    """Reads no weights. A model that nothing here can run is refused before they are fetched."""
    return open_checkpoint(name_or_path, parse_config)


def load_target(
    checkpoint: Checkpoint, ops: Ops, dtype: str | None, quant_type: str, adapter: AdapterChoice | None
) -> Model:
    return Decoder(checkpoint, ops, dtype, quant_type, adapter)
