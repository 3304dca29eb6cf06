"""The files of a training run, from which an interrupted one resumes."""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from predictor.drafters.head.file import CONFIG, TRAINING
from predictor.errors import PredictorError
from predictor.files.reading import read_text
from predictor.files.writing import is_partial, lock, replace_file

VERSION = 1
RUN, RECORDS, STATE = "run.json", "records.bin", "state.safetensors"
START_OVER = "delete it to start over, or give another output_dir"


@dataclass
class Progress:
    seconds: float = 0.0
    answers: int = 0  # with those held out
    tokens: int = 0
    held_out_tokens: int = 0
    steps: int = 0
    total_steps: int | None = None
    curve: list[dict[str, Any]] = field(default_factory=list)  # held-out acceptance over time


class Workspace:
    def __init__(self, output_dir: str) -> None:
        self.head = Path(output_dir)
        self.folder = self.head / TRAINING
        self._identity: dict[str, Any] = {}

    def refuse_taken(self) -> None:
        if os.path.exists(self.head / CONFIG):
            raise PredictorError(f"{self.head} already holds a head; {START_OVER}")
        if os.path.lexists(self.head) and not (self.folder / RUN).is_file():
            # A run that was killed as it began leaves its folder and a partial file.
            others = (path for path in self.head.rglob("*") if path != self.folder and not is_partial(path))
            if not self.head.is_dir() or any(others):
                raise PredictorError(f"{self.head} is not an empty folder; give a new or empty output_dir")

    @contextlib.contextmanager
    def opened(self, identity: dict[str, Any]) -> Iterator[tuple[Progress, dict[str, NDArray[Any]] | None]]:
        """Locks the folder. Gives how far its run has come, and the trainer's state if training has begun."""
        self._identity = json.loads(json.dumps(identity))
        self.folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self.head, os.O_RDONLY)
        try:
            lock(descriptor, f"another run is training in {self.head}; wait for it to end")
            if not (self.folder / RUN).exists():
                self.save_answers(Progress())
            yield self._read()
        finally:
            os.close(descriptor)

    def save_answers(self, progress: Progress) -> None:
        run = {"version": VERSION, "identity": self._identity, "progress": asdict(progress)}
        replace_file(self.folder / RUN, json.dumps(run).encode())

    def save_training(self, progress: Progress, state: dict[str, NDArray[Any]]) -> None:
        """The progress goes in the same file as the weights, so that the two always agree."""
        note = np.frombuffer(json.dumps(asdict(progress)).encode(), np.uint8)
        replace_file(self.folder / STATE, save(state | {"progress": note}))

    def records(self, record: np.dtype[Any], count: int) -> NDArray[Any]:
        """The first `count`, mapped from the file. Any after them were never counted, and are dropped."""
        with (self.folder / RECORDS).open("ab") as file:
            if file.tell() < count * record.itemsize:
                raise PredictorError(f"the run in {self.head} has lost some of its {RECORDS}; {START_OVER}")
            file.truncate(count * record.itemsize)
        return (
            np.memmap(self.folder / RECORDS, record, "r").view(np.ndarray) if count else np.empty(0, record)
        )

    def clear(self, keep_data: bool) -> None:
        for name in (STATE,) if keep_data else (STATE, RECORDS, RUN):
            (self.folder / name).unlink(missing_ok=True)
        for path in filter(is_partial, list(self.head.rglob("*"))):  # left by kills
            path.unlink()
        with contextlib.suppress(OSError):  # it is not empty
            self.folder.rmdir()

    def _read(self) -> tuple[Progress, dict[str, NDArray[Any]] | None]:
        try:
            run = json.loads(read_text(str(self.folder / RUN), "training record", 1))
            if run["version"] != VERSION:
                raise PredictorError(f"the run in {self.head} is from another release; {START_OVER}")
            for name, value in self._identity.items():
                if run["identity"].get(name, value) != value:  # an older run recorded fewer
                    raise PredictorError(
                        f"the run in {self.head} began with another {name}; use the same, {START_OVER}"
                    )
            if not (self.folder / STATE).exists():
                return Progress(**run["progress"]), None
            state = load_file(self.folder / STATE)
            return Progress(**json.loads(state.pop("progress").tobytes())), state
        except PredictorError:
            raise
        except (SafetensorError, ValueError, KeyError, TypeError):
            raise PredictorError(f"the run in {self.head} is damaged; {START_OVER}") from None
