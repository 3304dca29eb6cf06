"""A model in a GGUF file."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from predictor.checkpoints import files
from predictor.checkpoints.base import Checkpoint
from predictor.checkpoints.generation import gguf_sampling
from predictor.checkpoints.gguf.config import GgufSettings, architecture_of
from predictor.checkpoints.gguf.naming import GgufNaming
from predictor.checkpoints.gguf.vocabulary import GgufVocabulary
from predictor.checkpoints.naming import CheckConfig, CheckNames, Naming
from predictor.checkpoints.renamed import RenamedTensors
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


def open_gguf(name: str, path: Path, families: Sequence[Naming], check_config: CheckConfig) -> GgufCheckpoint:
    from predictor.checkpoints.gguf.file import GgufFile  # it needs the gguf package

    return _checkpoint(name, GgufFile(path), families, check_config)


def check_gguf(
    file: "GgufFile", families: Sequence[Naming], check_config: CheckConfig, check_names: CheckNames
) -> None:
    """For a file that is not downloaded yet."""
    checkpoint = _checkpoint(str(file.path), file, families, check_config)
    with _as_config(file):
        check_names(checkpoint.config, checkpoint.weights)


def _checkpoint(
    name: str, file: "GgufFile", families: Sequence[Naming], check_config: CheckConfig
) -> GgufCheckpoint:
    from predictor.checkpoints.gguf.weights import GgufWeights  # it needs the gguf package

    config, family, naming = _read_config(file, families)
    with _as_config(file):
        check_config(config)
    weights = RenamedTensors(GgufWeights(file, naming, config), family)
    vocabulary = GgufVocabulary(file.path, file.metadata)
    if len(vocabulary.tokens) > config["vocab_size"]:
        raise PredictorError(
            f"{file.path} has {len(vocabulary.tokens)} tokens, but embeds only {config['vocab_size']}; "
            "convert or download it again"
        )
    return GgufCheckpoint(
        name, file.path.parent, config, vocabulary.end_token_ids, weights, file.paths, vocabulary
    )


def _read_config(file: "GgufFile", families: Sequence[Naming]) -> tuple[dict[str, Any], Naming, GgufNaming]:
    """As the first family of the file's architecture that understands all its settings."""
    namings = {family: family.gguf for family in families if family.gguf}
    architecture = architecture_of(file, dict.fromkeys(naming.architecture for naming in namings.values()))
    refusals = []
    for family, naming in namings.items():
        if naming.architecture == architecture and (
            not naming.needs or file.metadata.get(f"{architecture}.{naming.needs}")
        ):
            settings = GgufSettings(file, architecture)
            try:
                config = {"model_type": family.model_type} | naming.read_config(settings)
                settings.refuse_the_rest()
                return config, family, naming
            except PredictorError as error:
                refusals.append(error)
    raise refusals[-1]


@contextmanager
def _as_config(file: "GgufFile") -> Iterator[None]:
    """A check's error speaks of config.json, which here is the file."""
    try:
        yield
    except PredictorError as error:
        raise PredictorError(str(error).replace(files.CONFIG, str(file.path))) from error
