"""Finds what draft_model_name_or_path names, a head or a whole model, and a model's own MTP layer."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from predictor.checkpoints import files
from predictor.checkpoints.base import Checkpoint, TensorSource
from predictor.checkpoints.hub_name import parse_hub_name
from predictor.checkpoints.naming import Naming
from predictor.checkpoints.paddlenlp import PaddleNLPWeights
from predictor.checkpoints.renamed import RenamedTensors
from predictor.checkpoints.safetensors import SafetensorsWeights
from predictor.errors import PredictorError
from predictor.model_loader.families import find_family, is_known, record
from predictor.model_loader.loading import open_checkpoint
from predictor.models.heads import layouts, mtp

_NAMING = Naming(model_type="", architecture="", renames=layouts.RENAMES)


class StoredHead(NamedTuple):
    name: str
    kind: str
    config: Mapping[str, Any]
    weights: TensorSource
    files: Sequence[Path]
    tokens: NDArray[np.int64] | None = None  # the target's, for each row of an output layer that is cut
    checkpoint: Checkpoint | None = None  # that an MTP layer is in, if that has a tokenizer


class _IsHead(Exception):
    """Ends the opening of a model once its config has shown that it is none."""


@contextmanager
def naming_the_head(name: str) -> Iterator[None]:
    try:
        yield
    except PredictorError as error:
        cause = str(error).replace(files.CONFIG, "its header") if files.is_gguf(name) else error
        raise PredictorError(f"cannot draft with the head {name}: {cause}") from error


def open_drafter(name: str, target: Checkpoint, needs_head: bool = False) -> StoredHead | Checkpoint:
    """If it `needs_head`, a model's MTP layer is one, and a model without any is refused."""

    def check(config: Mapping[str, Any]) -> None:
        if layouts.is_head(config):
            raise _IsHead
        if needs_head and not mtp.may_have(_model_type(config)):
            raise _not_a_head(name)
        record(config)

    if path := _eagle3_gguf(name):
        with naming_the_head(name):
            return _open_gguf(name, path, target)
    try:
        checkpoint = open_checkpoint(name, check)
    except _IsHead:
        with naming_the_head(name):
            return _open_folder(name, target)
    is_whole = any(own.startswith("model.layers.0.") for own in checkpoint.weights)
    if (head := _mtp_of(checkpoint)) and (needs_head or not is_whole):
        return head
    if needs_head:
        raise _not_a_head(name)
    return checkpoint


def own_head(target: Checkpoint) -> StoredHead | None:
    """The model's MTP layer, from its own weights or from the GGUF file mtp-NAME beside it."""
    if not mtp.may_have(_model_type(target.config)):
        return None
    beside = target.weight_files[0].with_name(f"mtp-{target.weight_files[0].name}")
    head = _mtp_of(target)
    if head is None and files.has_gguf_suffix(beside.name) and os.path.isfile(beside):
        return _mtp_of(open_checkpoint(str(beside), record))
    return head


def _mtp_of(checkpoint: Checkpoint) -> StoredHead | None:
    if not mtp.is_in(_model_type(checkpoint.config), checkpoint.weights):
        return None
    return StoredHead(
        checkpoint.name,
        layouts.MTP,
        checkpoint.config,
        checkpoint.weights,
        checkpoint.weight_files,
        None,
        checkpoint,
    )


def _model_type(config: Mapping[str, Any]) -> str:
    return find_family(config).model_type if is_known(config) else ""


def _not_a_head(name: str) -> PredictorError:
    return PredictorError(
        f"{name} is not a draft head's folder or file; for a whole model, use speculate_method draft_model"
    )


def _eagle3_gguf(name: str) -> Path | None:
    """On the hub it is known by its name, since a model's header is checked before any download."""
    if hub_name := parse_hub_name(name):
        if not (hub_name.asks_for_gguf and "eagle3" in name.lower()):
            return None
        from predictor.checkpoints.gguf.download import fetch_gguf
        from predictor.checkpoints.snapshot import Snapshot, quiet_hub

        with quiet_hub():
            name = str(fetch_gguf(Snapshot(hub_name.repository), hub_name, lambda file: None))
    if not files.is_gguf(name):
        return None
    from predictor.checkpoints.gguf.eagle3 import ARCHITECTURE  # these need the gguf package
    from predictor.checkpoints.gguf.file import GgufFile

    path = Path(os.path.expanduser(name)).absolute()
    architecture = GgufFile(path).metadata.get("general.architecture")
    return path if isinstance(architecture, str) and architecture == ARCHITECTURE else None


def _open_gguf(name: str, path: Path, target: Checkpoint) -> StoredHead:
    from predictor.checkpoints.gguf.eagle3 import Eagle3File

    file = Eagle3File(path, target.config.get("vocab_size", 0))
    config = file.config()
    weights = RenamedTensors(file.weights(config), _NAMING)
    return StoredHead(name, layouts.EAGLE3, config, weights, file.paths, file.tokens())


def _open_folder(name: str, target: Checkpoint) -> StoredHead:
    hub_name = parse_hub_name(name)
    folder = _download(hub_name.repository) if hub_name else Path(os.path.expanduser(name)).absolute()
    config = files.read_json(folder / files.CONFIG)
    kind = layouts.kind_of(config)
    if not (first := files.first_present(folder, (files.WEIGHTS, files.WEIGHTS_INDEX))):
        raise files.lacks_file(name, files.WEIGHTS, os.listdir(folder))
    paths = files.weight_files(first)
    stored, every_file = SafetensorsWeights(paths), [folder / files.CONFIG, *paths]
    if kind == layouts.MTP:  # as FastDeploy has it: the layer alone, in a folder of its own
        family = find_family(target.config)
        weights: TensorSource = stored
        if any(own.startswith(f"{family.paddle_type}.") for own in stored):
            weights = PaddleNLPWeights(paths, target.config, family.paddle, [family.paddle_type])
        return StoredHead(name, kind, target.config, RenamedTensors(weights, family), every_file)
    tokens = None
    if offsets := stored.stored.get("d2t"):
        if len(offsets.shape) != 1 or offsets.dtype.kind != "i":
            raise files.damaged(offsets.file, "d2t is not a list of whole numbers")
        tokens = offsets.read().astype(np.int64) + np.arange(offsets.shape[0])
    return StoredHead(name, kind, config, RenamedTensors(stored, _NAMING), every_file, tokens)


def _download(repository: str) -> Path:
    from predictor.checkpoints.snapshot import Snapshot, quiet_hub  # a path need not wait for its imports

    with quiet_hub():
        snapshot = Snapshot(repository)
        layouts.kind_of(files.read_json(snapshot.require(files.CONFIG)))
        first = snapshot.fetch(files.WEIGHTS) or snapshot.fetch(files.WEIGHTS_INDEX)
        for path in files.weight_files(first or snapshot.require(files.WEIGHTS)):
            snapshot.require(path.name)
        return snapshot.folder
