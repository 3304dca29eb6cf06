"""Draft memory on disk: safetensors, with a version, the tokenizer's fingerprint and a checksum."""

import hashlib
import os
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from predictor.drafters.guessing.guesser import BOUNDARY, GUESSES, Memory
from predictor.errors import PredictorError
from predictor.files.writing import replace_file
from predictor.text.tokenizer import Tokenizer

FORMAT = "predictor-draft-memory"
VERSION = 1
LARGEST_FILE = 64 << 20  # a full memory takes 17 MiB


def _checksum(answers: NDArray[Any], guesses: NDArray[Any]) -> str:
    return hashlib.sha256(answers.tobytes() + guesses.tobytes()).hexdigest()


class MemoryFile:
    def __init__(self, path: str, tokenizer: Tokenizer, vocabulary: int) -> None:
        self._name = path
        self._path = Path(path).expanduser().resolve()
        self._tokenizer, self._fingerprint = tokenizer, tokenizer.fingerprint()
        self._vocabulary = vocabulary

    def load_into(self, memory: Memory) -> None:
        """A missing file is an empty memory. Raises if the file is not one that may be overwritten."""
        if not os.access(self._path.parent, os.W_OK):
            raise self._refusal("can't be written, as its folder is missing or read-only")
        if not self._path.exists():
            return
        if not self._path.is_file() or self._path.stat().st_size > LARGEST_FILE:
            raise self._refusal("is not a draft memory")
        try:
            with safetensors.safe_open(self._path, "np") as file:
                about = file.metadata() or {}
                self._check_origin(about)
                answers, guesses = file.get_tensor("answers"), file.get_tensor("guesses")
        except (
            safetensors.SafetensorError,
            OSError,
            TypeError,
            AttributeError,
        ) as error:  # types numpy lacks
            raise self._refusal("is damaged, or is not a draft memory") from error
        is_whole = (
            about.get("checksum") == _checksum(answers, guesses)
            and (answers.dtype, answers.ndim) == (np.int32, 1)
            and (guesses.dtype, guesses.shape[1:]) == (np.uint8, (GUESSES.itemsize,))
        )
        if not is_whole:
            raise self._refusal("is damaged")
        records = guesses.reshape(-1).view(GUESSES)
        tokens, probabilities = records["guesses"]["token"], records["guesses"]["probability"]
        if (
            (answers < BOUNDARY).any()
            or (tokens < 0).any()
            or not ((probabilities >= 0) & (probabilities <= 1)).all()
        ):
            raise self._refusal("is damaged")
        # Models that share a tokenizer may pad their vocabularies differently.
        answers[answers >= self._vocabulary] = BOUNDARY
        probabilities[tokens >= self._vocabulary] = 0
        tokens[tokens >= self._vocabulary] = 0
        memory.restore(answers, records)

    def save(self, memory: Memory) -> None:
        """Replaces the file in one step, so that a crash leaves the old one or the new one."""
        answers, records = memory.export()
        guesses = records.view(np.uint8).reshape(-1, GUESSES.itemsize)
        about = {"format": FORMAT, "version": str(VERSION), "tokenizer": self._fingerprint}
        about["checksum"] = _checksum(answers, guesses)
        content = safetensors.numpy.save({"answers": answers, "guesses": guesses}, about)
        replace_file(self._path, content, mode=0o600)  # it holds people's answers

    def _check_origin(self, about: dict[str, str]) -> None:
        if about.get("format") != FORMAT:
            raise self._refusal("is not a draft memory")
        if about.get("version") != str(VERSION):
            raise self._refusal(
                f"has version {about.get('version')!r:.20}, and this predictor reads {VERSION}"
            )
        if (stored := about.get("tokenizer")) != self._fingerprint and not self._tokenizer.extends(stored):
            raise self._refusal("was made with another tokenizer")

    def _refusal(self, fault: str) -> PredictorError:
        return PredictorError(
            f"draft_memory {self._name} {fault}; it was left as it is, so name another file"
        )
