"""A model in a GGUF file, on disk or in a hub repository."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from predictor.checkpoints import files
from predictor.checkpoints.base import Checkpoint
from predictor.checkpoints.generation import gguf_sampling
from predictor.checkpoints.gguf.config import GgufSettings, architecture_of
from predictor.checkpoints.gguf.naming import GgufNaming
from predictor.checkpoints.gguf.vocabulary import GgufVocabulary
from predictor.checkpoints.naming import Naming
from predictor.errors import PredictorError

if TYPE_CHECKING:
    from predictor.checkpoints.gguf.file import GgufFile


@dataclass(frozen=True)
class GgufCheckpoint(Checkpoint):
    vocabulary: GgufVocabulary

    def fingerprint(self) -> str:
        """The file holds everything, so its neighbours do not count."""
        return self.weights.fingerprint()

    def sampling(self) -> dict[str, Any]:
        return gguf_sampling(self.vocabulary.metadata, self.vocabulary.path)


def open_gguf(
    name: str, families: Sequence[Naming], check_config: Callable[[dict[str, Any]], object]
) -> GgufCheckpoint:
    # These need the gguf package, whose absence is reported before anything is downloaded.
    from predictor.checkpoints.gguf.file import GgufFile
    from predictor.checkpoints.gguf.weights import GgufWeights

    file = GgufFile(find_gguf(name))
    config, naming = _read_config(file, families)
    try:
        check_config(config)
    except PredictorError as error:
        raise PredictorError(str(error).replace(files.CONFIG, str(file.path))) from error
    weights = GgufWeights(file, naming, config.get("head_dim", 0))
    vocabulary = GgufVocabulary(file.path, file.metadata)
    if len(vocabulary.tokens) > config["vocab_size"]:
        raise PredictorError(
            f"{file.path} has {len(vocabulary.tokens)} tokens, but embeds only {config['vocab_size']}; "
            "convert or download it again"
        )
    return GgufCheckpoint(
        name, file.path.parent, config, vocabulary.end_token_ids, weights, file.paths, vocabulary
    )


def _read_config(file: "GgufFile", families: Sequence[Naming]) -> tuple[dict[str, Any], GgufNaming]:
    """As the first family of the file's architecture that understands all its settings."""
    namings = {family.model_type: family.gguf for family in families if family.gguf}
    architecture = architecture_of(file, dict.fromkeys(naming.architecture for naming in namings.values()))
    refusals = []
    for model_type, naming in namings.items():
        if naming.architecture == architecture:
            settings = GgufSettings(file, architecture)
            try:
                config = {"model_type": model_type} | naming.read_config(settings)
                settings.refuse_the_rest()
                return config, naming
            except PredictorError as error:
                refusals.append(error)
    raise refusals[-1]


def find_gguf(name: str) -> Path:
    """A local path, or OWNER/REPOSITORY/FILE on the hub, which is downloaded with all its parts."""
    path = os.path.expanduser(name)
    if os.path.lexists(path):
        return Path(path).absolute()
    is_local = name.startswith((".", "/", "~")) or "\\" in name or os.path.isdir(os.path.dirname(path))
    if is_local or name.count("/") < 2 or {"", ".", ".."} & set(name.split("/")):
        raise PredictorError(
            f"the file {name!r} does not exist; check the path, or name a file on the hub as "
            "owner/repository/file.gguf"
        )
    owner, repository, file = name.split("/", 2)
    return _fetch(f"{owner}/{repository}", file)


def _fetch(repository: str, file: str) -> Path:
    from predictor.checkpoints.gguf.file import part_names
    from predictor.checkpoints.hub import Snapshot, quiet_hub  # a local file need not wait for this

    paths = []
    with quiet_hub():
        for part in part_names(file):
            path = Snapshot(repository).fetch(part)
            if path is None:
                raise PredictorError(
                    f"{repository} has no file {part!r}; check the spelling against the repository's files"
                )
            paths.append(path)
    return paths[0]
