"""Finds a model by its folder, file or hub name."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from predictor.checkpoints import files, generation, paddlenlp
from predictor.checkpoints.base import EMBEDDING, OUTPUT, Checkpoint, TensorSource
from predictor.checkpoints.gguf.checkpoint import check_gguf, open_gguf
from predictor.checkpoints.hub_name import parse_hub_name
from predictor.checkpoints.naming import CheckConfig, CheckNames, Naming
from predictor.checkpoints.quantized.settings import with_quantization
from predictor.checkpoints.quantized.weights import open_safetensors
from predictor.checkpoints.renamed import RenamedTensors
from predictor.checkpoints.text_model import text_config
from predictor.errors import PredictorError

_COMPARED_ROWS = 1024


def read_checkpoint(
    name_or_path: str,
    families: Sequence[Naming],
    check_config: CheckConfig,
    check_names: CheckNames,
    revision: str | None = None,
) -> Checkpoint:
    """The checks run before any weights are fetched; `check_names` only then, where the names can be had."""
    name = os.fspath(name_or_path)
    if hub_name := parse_hub_name(name):
        from predictor.checkpoints.hub import fetch_model  # a path need not wait for the hub's imports

        path = fetch_model(
            hub_name,
            revision,
            lambda config: check_config(paddlenlp.family_config(config, families)),
            lambda config, names: check_names(paddlenlp.family_config(config, families), names),
            partial(check_gguf, families=families, check_config=check_config, check_names=check_names),
        )
    elif revision is not None:
        raise PredictorError(f"revision is for a name on the hub, and {name} is a local path; leave it out")
    else:
        path = Path(os.path.expanduser(name)).absolute()
    if files.is_gguf(str(path)):
        return open_gguf(name, path, families, check_config)
    if not os.path.isdir(path):
        raise PredictorError(
            f"{name} is a file, but not GGUF; give the folder that holds {files.CONFIG} and the weights"
        )
    if not os.access(path, os.R_OK | os.X_OK):
        raise PredictorError(f"cannot read the model folder {name}; check its permissions")
    return _open_folder(name, path, families, check_config)


def _open_folder(name: str, folder: Path, families: Sequence[Naming], check: CheckConfig) -> Checkpoint:
    config = with_quantization(files.read_json(_require(folder, files.CONFIG)), folder)
    model_types = {own for family in families for own in (family.model_type, family.paddle_type)}
    is_paddlenlp = paddlenlp.holds_its_weights(folder, config, model_types)
    config = paddlenlp.family_config(text_config(paddlenlp.standard_config(config, is_paddlenlp)), families)
    check(config)
    paths = files.weight_files(_require(folder, *files.WEIGHT_FILES))
    naming = next((family for family in families if family.describes(config)), None)
    weights: TensorSource
    if is_paddlenlp:
        weights = stored = paddlenlp.PaddleNLPWeights(
            paths, config, naming.paddle if naming else None, model_types
        )
        if stored.has_own_output_layer:
            config["tie_word_embeddings"] = False
    else:
        weights = open_safetensors(paths, config, naming.transposed if naming else None)
    weights = RenamedTensors(weights, naming) if naming else weights
    if not is_paddlenlp and config.get("tie_word_embeddings", True) is True and _stores_two_tables(weights):
        config["tie_word_embeddings"] = False
    _require(folder, *files.TOKENIZER_FILES)
    return Checkpoint(name, folder, config, generation.end_tokens(folder), weights, paths)


def _stores_two_tables(weights: TensorSource) -> bool:
    """A fine-tune may untie the output layer and keep its base's config. transformers trusts the weights."""
    names = (f"{EMBEDDING}.weight", f"{OUTPUT}.weight")
    if not all(name in weights and len(weights.shape(name)) == 2 for name in names):
        return False
    for start in range(0, weights.shape(names[0])[0], _COMPARED_ROWS):
        pair = [weights.read(name, start, start + _COMPARED_ROWS) for name in names]
        if pair[0].dtype != pair[1].dtype:
            pair = [rows.astype(np.float32) for rows in pair]
        if pair[0].tobytes() != pair[1].tobytes():
            return True
    return False


def _require(folder: Path, *alternatives: str) -> Path:
    path = files.first_present(folder, alternatives)
    if path is None:
        raise files.lacks_file(str(folder), alternatives[0], os.listdir(folder))
    return path
