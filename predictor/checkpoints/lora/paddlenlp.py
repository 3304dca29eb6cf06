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
_KEY = re.compile(r"(\w+)\.(layers\.\d+\.\w+\.\w+)\.lora_([AB])")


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
    for key, array in stored.items():
        if not (match := _KEY.fullmatch(key)):
            raise adapter.other_maths(f"the tensor {key!r}")
        if match[1] not in (*(family.model_type for family in base.families), "model"):
            raise adapter.other_family(match[1], base.families[0].model_type)
        halves[f"model.{match[2]}"]["down" if match[3] == "A" else "up"] = Factor.stored(
            key, array
        ).transposed()
    rank, alpha, rslora = settings.get("r", 8), settings.get("lora_alpha", 8), settings.get("rslora")
    for module, own in halves.items():
        update = adapter.scaled(module, adapter.pair(module, own), rank, alpha, rslora)
        adapter.updates |= _unfuse(adapter, module, update, base)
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


def _unfuse(adapter: Adapter, module: str, update: Update, base: Base) -> dict[str, Update]:
    """A fused module's parts share its `down`, and each has some rows of its `up`."""
    parent, _, last = module.rpartition(".")
    outputs, _ = update.shape
    if last == "qkv_proj":  # for each KV head: its queries, its key, its value
        queries = base.num_heads // base.num_kv_heads * base.head_dim
        widths, groups = {"q": queries, "k": base.head_dim, "v": base.head_dim}, base.num_kv_heads
    elif last == "gate_up_fused_proj":
        widths, groups = {"gate": outputs // 2, "up": outputs // 2}, 1
    else:
        return {module: update}
    if outputs != (expected := groups * sum(widths.values())):
        raise adapter.misfit(f"its {module} has {outputs} outputs, and the model's has {expected}")

    def read(start: int, stop: int) -> NDArray[Any]:
        grouped = np.reshape(update.up.read(), (groups, -1, update.rank))
        return grouped[:, start:stop].reshape(-1, update.rank)

    parts, start = {}, 0
    for part, width in widths.items():
        up = Factor((groups * width, update.rank), partial(read, start, start + width))
        parts[f"{parent}.{part}_proj"] = update._replace(up=up)
        start += width
    return parts
