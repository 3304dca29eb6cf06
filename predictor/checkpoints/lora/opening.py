"""Finds a LoRA adapter by its folder, file or hub name."""

import os
from pathlib import Path

from predictor.checkpoints.lora import paddlenlp, peft
from predictor.checkpoints.lora.base import Adapter, Base
from predictor.errors import PredictorError

_WANTED = f"a folder that holds {peft.CONFIG} or {paddlenlp.CONFIG}, or a .gguf file"


def open_adapter(name: str, base: Base) -> Adapter:
    """Reads settings and headers, and no tensor."""
    adapter = _read(name, base)
    if not adapter.updates:
        raise adapter.damaged("it holds no LoRA matrices")
    return adapter


def _read(name: str, base: Base) -> Adapter:
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        if not os.access(path, os.R_OK | os.X_OK):
            raise PredictorError(f"cannot read the adapter folder {name}; check its permissions")
        if os.path.lexists(path / peft.CONFIG):
            return peft.read_peft(name, path, base)
        if os.path.lexists(path / paddlenlp.CONFIG):
            return paddlenlp.read_paddlenlp(name, path, base)
    elif os.path.lexists(path):
        if name.lower().endswith(".gguf"):
            from predictor.checkpoints.lora.gguf import read_gguf  # needs an optional package

            return read_gguf(name, path, base)
    elif name.count("/") == 1 and not name.startswith((".", "/", "~")) and not name.endswith(("/", ".gguf")):
        return peft.read_peft(name, _fetch_peft(name), base)
    else:
        raise PredictorError(f"lora_path {name!r} does not exist; check the path")
    raise PredictorError(f"lora_path {name} is not an adapter; give {_WANTED}")


def _fetch_peft(name: str) -> Path:
    from predictor.checkpoints.hub import Snapshot, quiet_hub  # a folder need not wait for these imports

    with quiet_hub():
        snapshot = Snapshot(name)
        for file in (peft.CONFIG, peft.WEIGHTS):
            if not snapshot.fetch(file):
                raise PredictorError(
                    f"{name} on the hub has no {file}; give a PEFT adapter saved as safetensors, "
                    f"or download the adapter and give {_WANTED}"
                )
        return snapshot.folder
