"""An adapter in a GGUF file. Importing this module needs the `gguf` package."""

import re
from collections import defaultdict
from pathlib import Path

from predictor.checkpoints.base import EMBEDDING
from predictor.checkpoints.gguf.file import GgufFile
from predictor.checkpoints.lora.base import Adapter, Base, Factor, Update
from predictor.checkpoints.renamed import STACKED_EXPERTS
from predictor.errors import PredictorError

_KEY = re.compile(r"([\w.]+\.weight)\.lora_([ab])")


def read_gguf(name: str, path: Path, base: Base) -> Adapter:
    file = GgufFile(path)
    metadata, family, naming = file.metadata, base.families[0], base.families[0].gguf
    adapter = Adapter(name, [path], metadata.get("general.base_model.0.name"), is_gguf=True)
    if str(metadata.get("general.type")) != "adapter":
        raise PredictorError(f"{name} is a GGUF file, but not an adapter; give a model as model_name_or_path")
    if (kind := str(metadata.get("adapter.type"))) != "lora":
        raise adapter.other_maths("adapter.type", kind)
    if "adapter.alora.invocation_tokens" in metadata:
        raise adapter.other_maths("adapter.alora.invocation_tokens")
    trained = str(metadata.get("general.architecture"))
    if naming is None or trained != naming.architecture:
        raise adapter.other_family(trained, family.model_type)
    halves: dict[str, dict[str, Factor]] = defaultdict(dict)
    for key in file.names:
        match = _KEY.fullmatch(key)
        if not match or not (held := naming.tensors_in(match[1], base.config)):
            raise adapter.other_maths(f"the tensor {key!r}")
        factor, is_a = _factor(file, key), match[2] == "a"
        if f"{EMBEDDING}.weight" in held:  # lora_a is [vocabulary, rank] and lora_b is [hidden, rank]
            halves[match[1]]["up" if is_a else "down"] = factor if is_a else factor.transposed()
        else:
            halves[match[1]]["down" if is_a else "up"] = factor
    alpha = metadata.get("adapter.lora.alpha", 0)
    is_unscaled = isinstance(alpha, int | float) and alpha == 0  # as llama.cpp reads it
    for stored, own in halves.items():
        for weight, rows in naming.tensors_in(stored, base.config).items():
            if base.unused.fullmatch(weight):
                continue
            module = weight.removesuffix(".weight")
            update = _pair(adapter, module, own, base)
            update = update._replace(up=update.up.rows(rows))
            if naming.is_paired(stored):
                update = update._replace(up=_unpermuted(update.up, base.head_dim))
            adapter.add(
                module,
                update if is_unscaled else adapter.scaled(module, update, update.rank, alpha, rslora=False),
            )
    return adapter


def _factor(file: GgufFile, key: str) -> Factor:
    return Factor(file.shape(key), lambda: file.read(key).reshape(file.shape(key)))


def _pair(adapter: Adapter, module: str, halves: dict[str, Factor], base: Base) -> Update:
    if not (stack := STACKED_EXPERTS.fullmatch(module)):
        return adapter.pair(module, halves)
    update = adapter.pair(module, halves, stack=next(iter(halves.values())).shape[:1])
    stored, count = update.down.shape[0], base.experts_in(stack[1])
    if stored != count:
        raise adapter.misfit(f"its {module} has {stored} experts, and the model's has {count}")
    if update.shape[0] % len(stack[2].split("_")):
        raise adapter.damaged(f"{module} has an odd number of outputs")
    return update


def _unpermuted(up: Factor, head_dim: int) -> Factor:
    """In the file, the rows of a head's two halves alternate."""
    pairs = (-1, head_dim // 2, 2, up.shape[1])
    return Factor(up.shape, lambda: up.read().reshape(pairs).swapaxes(1, 2).reshape(up.shape))
