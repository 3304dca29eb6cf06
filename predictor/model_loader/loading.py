"""Picks the code that runs a checkpoint as the target."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from predictor.checkpoints.base import Checkpoint
from predictor.checkpoints.checkpoint import read_checkpoint
from predictor.checkpoints.naming import CheckConfig
from predictor.graph.family import Family
from predictor.model_loader.base import AdapterChoice, Model
from predictor.model_loader.decoder import Decoder
from predictor.model_loader.families import all_families, is_known, record
from predictor.model_loader.tensors import check_names
from predictor.model_loader.wrapped.families import WRAPPED_FAMILIES, WrappedFamily, find_wrapped_family
from predictor.ops.interface import Ops


def open_checkpoint(
    name_or_path: str, check_config: CheckConfig = lambda config: None, revision: str | None = None
) -> Checkpoint:
    """A folder, a GGUF file or a hub name. Loads no weights; `check_config` runs before any are fetched."""
    checkpoint = read_checkpoint(name_or_path, all_families(), check_config, _check_names, revision)
    model_type = checkpoint.config.get("model_type")
    families: list[Family | WrappedFamily] = [*all_families(), *WRAPPED_FAMILIES]
    own = (family.tokenizer_class for family in families if family.model_type == model_type)
    return replace(checkpoint, tokenizer_class=next(own, None))


def open_target(name_or_path: str, revision: str | None = None) -> Checkpoint:
    """Refuses a model that nothing here can run."""
    return open_checkpoint(name_or_path, _check_config, revision)


def load_target(
    checkpoint: Checkpoint, ops: Ops, dtype: str | None, quant_type: str, adapter: AdapterChoice | None
) -> Model:
    if is_known(checkpoint.config):
        return Decoder(checkpoint, ops, dtype, quant_type, adapter)
    from predictor.model_loader.wrapped.model import WrappedModel  # it imports Paddle

    return WrappedModel(checkpoint, ops, dtype, quant_type, adapter)


def _check_config(config: Mapping[str, Any]) -> object:
    return record(config) if is_known(config) else find_wrapped_family(config)


def _check_names(config: Mapping[str, Any], names: Iterable[str]) -> None:
    if is_known(config):
        check_names(record(config), names)
