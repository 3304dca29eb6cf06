"""Finds a LoRA adapter by its folder, file or hub name."""

import os
from pathlib import Path

from predictor.checkpoints import files
from predictor.checkpoints.base import Checkpoint
from predictor.checkpoints.gguf.checkpoint import GgufCheckpoint
from predictor.checkpoints.lora import paddlenlp, peft
from predictor.checkpoints.lora.base import Adapter, Base
from predictor.checkpoints.lora.experts import unstack
from predictor.errors import PredictorError

_WANTED = f"a folder that holds {peft.CONFIG} or {paddlenlp.CONFIG}, or a GGUF file"


def open_adapter(name: str, base: Base) -> Adapter:
    """Reads settings and headers, and no tensor."""
    adapter = _read(name, base)
    if not adapter.updates:
        raise adapter.damaged("it holds no LoRA matrices for the text model")
    adapter.updates = unstack(adapter.updates)
    return adapter


def embedded_adapter(checkpoint: Checkpoint) -> str | None:
    """The model's own folder, if an adapter lies in it. transformers applies such a one."""
    if isinstance(checkpoint, GgufCheckpoint):  # its neighbours do not count
        return None
    folder = checkpoint.folder
    return str(folder) if os.path.lexists(folder / peft.CONFIG) or paddlenlp.holds_adapter(folder) else None


def adapter_folder(name: str) -> Path | None:
    """Where its files lie, downloaded if need be. None for a GGUF file."""
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        if not os.access(path, os.R_OK | os.X_OK):
            raise PredictorError(f"cannot read the adapter folder {name}; check its permissions")
        if files.first_present(path, [peft.CONFIG, paddlenlp.CONFIG]):
            return path
    elif os.path.lexists(path):
        if files.is_gguf(name):
            return None
    elif name.count("/") == 1 and not name.startswith((".", "/", "~")) and not name.endswith(("/", ".gguf")):
        from predictor.checkpoints.hub import fetch_adapter  # a folder need not wait for these imports

        return fetch_adapter(name, _WANTED)
    else:
        raise PredictorError(f"lora_path {name!r} does not exist; check the path")
    raise PredictorError(f"lora_path {name} is not an adapter; give {_WANTED}")


def _read(name: str, base: Base) -> Adapter:
    folder = adapter_folder(name)
    if folder is None:
        from predictor.checkpoints.lora.gguf import read_gguf  # needs an optional package

        return read_gguf(name, Path(os.path.expanduser(name)), base)
    if os.path.lexists(folder / peft.CONFIG):
        return peft.read_peft(name, folder, base)
    return paddlenlp.read_paddlenlp(name, folder, base)
