"""A model in a GGUF file, on disk or in a hub repository."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from predictor.checkpoints import files
from predictor.checkpoints.base import Checkpoint
from predictor.checkpoints.generation import gguf_sampling
from predictor.checkpoints.gguf.vocabulary import GgufVocabulary
from predictor.errors import PredictorError


@dataclass(frozen=True)
class GgufCheckpoint(Checkpoint):
    vocabulary: GgufVocabulary

    def fingerprint(self) -> str:
        """The file holds everything, so its neighbours do not count."""
        return self.weights.fingerprint()

    def sampling(self) -> dict[str, Any]:
        return gguf_sampling(self.vocabulary.metadata, self.vocabulary.path)


def open_gguf(name: str, check_config: Callable[[dict[str, Any]], object]) -> GgufCheckpoint:
    # These need the gguf package, whose absence is reported before anything is downloaded.
    from predictor.checkpoints.gguf.config import read_config
    from predictor.checkpoints.gguf.file import GgufFile
    from predictor.checkpoints.gguf.weights import GgufWeights

    file = GgufFile(find_gguf(name))
    config = read_config(file)
    try:
        check_config(config)
    except PredictorError as error:
        raise PredictorError(str(error).replace(files.CONFIG, str(file.path))) from error
    weights = GgufWeights(file, config)
    vocabulary = GgufVocabulary(file.path, file.metadata)
    if len(vocabulary.tokens) > config["vocab_size"]:
        raise PredictorError(
            f"{file.path} has {len(vocabulary.tokens)} tokens, but embeds only {config['vocab_size']}; "
            "convert or download it again"
        )
    return GgufCheckpoint(name, file.path.parent, config, vocabulary.end_token_ids, weights, vocabulary)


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
