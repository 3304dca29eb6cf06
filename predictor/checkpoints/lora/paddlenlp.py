"""An adapter that PaddleNLP saved."""

import os
import re
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from predictor.checkpoints import files
from predictor.checkpoints.lora.base import Adapter, Base, Factor, Update
from predictor.checkpoints.pdparams import index_pdparams
from predictor.checkpoints.safetensors import SafetensorsWeights
from predictor.errors import PredictorError

CONFIG = files.PADDLENLP_LORA_CONFIG
_PDPARAMS = "lora_model_state.pdparams"
_SAFETENSORS = "peft_model.safetensors"
_INDEX = "peft_model.safetensors.index.json"

_OTHER_MATHS = ("pissa", "loraga", "use_mora", "lora_use_mixer", "nola", "do_qat", "trainable_modules")
_KEY = re.compile(r"((\w+)\.(?:\w+\.)?layers\.\d+\.[\w.]{1,200})\.lora_([AB])")


def read_paddlenlp(name: str, folder: Path, base: Base) -> Adapter:
    settings = files.read_json(folder / CONFIG)
    paths = _weight_files(name, folder)
    adapter = Adapter(name, [folder / CONFIG, *paths], settings.get("base_model_name_or_path"))
    for key in _OTHER_MATHS:
        if settings.get(key):
            raise adapter.other_maths(key)
    if settings.get("trainable_bias") not in (None, "none"):
        raise adapter.other_maths("trainable_bias", settings["trainable_bias"])
    targets = str(settings.get("target_modules"))
    adapter.covers_every_layer = not re.search(r"\d|layers", targets)
    halves: dict[str, dict[str, Factor]] = defaultdict(dict)
    stored = index_pdparams(paths[0]) if paths[0].name == _PDPARAMS else SafetensorsWeights(paths).stored
    naming, prefixes = base.families[0].paddle, {"model", *(family.paddle_type for family in base.families)}
    for key, array in stored.items():
        if base.unused.fullmatch(naming.rename(key, prefixes)):
            continue
        if not (match := _KEY.fullmatch(key)):
            raise adapter.other_maths(f"the tensor {key!r}")
        if match[2] not in prefixes:
            raise adapter.other_family(match[2], base.families[0].paddle_type)
        halves[match[1]]["down" if match[3] == "A" else "up"] = Factor.stored(key, array).transposed()
    rank, alpha, rslora = settings.get("r", 8), settings.get("lora_alpha", 8), settings.get("rslora")
    for module, own in halves.items():
        update = adapter.scaled(module, adapter.pair(module, own), rank, alpha, rslora)
        for weight, part in _unfuse(adapter, f"{module}.weight", update, base).items():
            adapter.add(base.rename(naming.rename(weight, prefixes).removesuffix(".weight")), part)
    return adapter


def holds_adapter(folder: Path) -> bool:
    """Other programs write a file of CONFIG's name too."""
    return os.path.lexists(folder / CONFIG) and bool(
        files.first_present(folder, [_INDEX, _SAFETENSORS, _PDPARAMS])
    )


def _weight_files(name: str, folder: Path) -> list[Path]:
    if os.path.lexists(folder / _INDEX):
        return [folder / shard for shard in files.shard_names(folder / _INDEX)]
    for file in (_SAFETENSORS, _PDPARAMS):
        if os.path.lexists(folder / file):
            return [folder / file]
    raise PredictorError(
        f"the adapter {name} has no {_PDPARAMS}, {_SAFETENSORS} or {_INDEX}; "
        "copy the whole adapter, and save a tensor-parallel one with merge_tensor_parallel"
    )


def _unfuse(adapter: Adapter, weight: str, update: Update, base: Base) -> dict[str, Update]:
    """A fused module's parts share its `down`, and each has some rows of its `up`."""
    fusion, (outputs, _) = (
        base.families[0].paddle.fusion(weight, base.num_heads, base.num_kv_heads),
        update.shape,
    )
    if fusion is None:
        return {weight: update}
    if not fusion.divides(outputs):
        raise adapter.misfit(f"its {weight:.80} has {outputs} outputs, which do not divide as the model's do")

    def read(rows: range) -> NDArray[Any]:
        grouped = np.reshape(update.up.read(), (fusion.groups, -1, update.rank))
        return grouped[:, rows.start : rows.stop].reshape(-1, update.rank)

    return {
        part: update._replace(up=Factor((fusion.groups * len(rows), update.rank), partial(read, rows)))
        for part, rows in fusion.parts(weight, outputs)
    }
