"""An adapter that Hugging Face's PEFT saved."""

import os
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from predictor.checkpoints import files
from predictor.checkpoints.base import EMBEDDING, OUTPUT
from predictor.checkpoints.lora.base import Adapter, Base, Factor
from predictor.checkpoints.safetensors import SafetensorsWeights
from predictor.errors import PredictorError

CONFIG = files.PEFT_CONFIG
WEIGHTS = files.PEFT_WEIGHTS
_PICKLED_WEIGHTS = "adapter_model.bin"

# PEFT switches each new variant on with a use_* or *_config key, so those are refused unless listed here.
_PLAIN_SETTINGS = ("use_rslora", "eva_config", "megatron_config", "runtime_config")
_OTHER_MATHS = (
    "lora_bias",
    "alora_invocation_tokens",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
)
# Other ways to start, such as PiSSA, OLoRA and LoftQ, change the base's weights.
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal")
_HALVES = {
    "lora_A.weight": "down",
    "lora_B.weight": "up",
    "lora_embedding_A": "up",  # these two are transposed, as an embedding is beside a linear weight
    "lora_embedding_B": "down",
}
_KEY = re.compile(r"(?:base_model\.model\.)?([\w.]{1,200}?)\.(lora_.*|(?:base_layer\.)?(?:weight|bias))")
_MAX_PATTERNS, _MAX_PATTERN_LENGTH, _MAX_PATTERN_CHOICES = 4096, 500, 3


def read_peft(name: str, folder: Path, base: Base) -> Adapter:
    settings, path = files.read_json(folder / CONFIG), folder / WEIGHTS
    adapter = Adapter(name, [folder / CONFIG, path], settings.get("base_model_name_or_path"))
    _refuse_other_maths(adapter, settings, base)
    if not os.path.lexists(path) and (folder / _PICKLED_WEIGHTS).exists():
        raise PredictorError(
            f"the adapter {name} has only {_PICKLED_WEIGHTS}, a pickle that could run code; "
            f"load it with peft and call save_pretrained, which writes {WEIGHTS}"
        )
    adapter.covers_every_layer = _covers_every_layer(settings)
    whole = SafetensorsWeights([path])
    halves: dict[str, dict[str, Factor]] = defaultdict(dict)
    for key, array in whole.stored.items():
        match = _KEY.fullmatch(key)
        if not match or (match[2].startswith("lora_") and match[2] not in _HALVES):
            raise adapter.other_maths(f"the tensor {key!r}")
        module, ending = match.groups()
        if ending in _HALVES:
            factor = Factor.stored(key, array)
            halves[module][_HALVES[ending]] = factor.transposed() if "embedding" in ending else factor
        else:
            adapter.replacements[f"{module}.{ending.removeprefix('base_layer.')}"] = (whole, key)
    if base.tied_embeddings:
        _keep_tables_tied(adapter, settings)
    rank_of = _setting_by_module(adapter, settings, "r", "rank_pattern")
    alpha_of = _setting_by_module(adapter, settings, "lora_alpha", "alpha_pattern")
    for module, own in halves.items():
        update, rslora = adapter.pair(module, own), settings.get("use_rslora")
        adapter.updates[module] = adapter.scaled(module, update, rank_of(module), alpha_of(module), rslora)
    return adapter


def _refuse_other_maths(adapter: Adapter, settings: dict[str, Any], base: Base) -> None:
    plain = {
        "peft_type": (None, "LORA"),
        "task_type": (None, "CAUSAL_LM"),
        "bias": (None, "none"),
        "init_lora_weights": _PLAIN_STARTS,
    }
    for key, values in plain.items():
        if settings.get(key) not in values:
            raise adapter.other_maths(key, settings[key])
    for key, value in settings.items():
        is_variant = key in _OTHER_MATHS or key.startswith("use_") or key.endswith("_config")
        if value and is_variant and key not in _PLAIN_SETTINGS:
            raise adapter.other_maths(f"{key!r:.60}")
    mapping = settings.get("auto_mapping")
    trained = mapping.get("base_model_class") if isinstance(mapping, dict) else None
    if trained not in (None, *(family.architecture for family in base.families)):
        raise adapter.other_family(trained, base.families[0].architecture)


def _covers_every_layer(settings: dict[str, Any]) -> bool:
    targets = settings.get("target_modules")
    if settings.get("layers_to_transform") not in (None, []) or settings.get("exclude_modules"):
        return False
    return isinstance(targets, list) and not re.search(r"\d", str(targets))


def _keep_tables_tied(adapter: Adapter, settings: dict[str, Any]) -> None:
    """A saved table stands in for both of a tied pair, unless it was trained as a copy of its own."""
    copies = settings.get("modules_to_save") or []
    tables = [table for table in (EMBEDDING, OUTPUT) if f"{table}.weight" in adapter.replacements]
    own = [table for table in tables if table.rpartition(".")[2] in str(copies)]
    if shared := [table for table in tables if table not in own]:
        for table in {EMBEDDING, OUTPUT} - set(own):
            adapter.replacements[f"{table}.weight"] = adapter.replacements[f"{shared[0]}.weight"]


def _setting_by_module(
    adapter: Adapter, settings: dict[str, Any], key: str, patterns_key: str
) -> Callable[[str], object]:
    """The value of the first pattern that matches the end of a module's name, or else the general one."""
    patterns = settings.get(patterns_key) or {}
    if not isinstance(patterns, dict) or len(patterns) > _MAX_PATTERNS:
        raise adapter.damaged(f"{patterns_key} is not an object of at most {_MAX_PATTERNS} patterns")
    compiled = [(_compile(adapter, patterns_key, pattern), value) for pattern, value in patterns.items()]

    def look_up(module: str) -> object:
        matching = (value for pattern, value in compiled if pattern.fullmatch(module[:100]))
        return next(matching, settings.get(key, 8))

    return look_up


def _compile(adapter: Adapter, key: str, pattern: str) -> re.Pattern[str]:
    # Repeated groups, or many choices in a row, could take exponential time to match.
    choices = len(re.findall(r"[*+?{(]", pattern.replace("(?:", "(")))
    if len(pattern) > _MAX_PATTERN_LENGTH or choices > _MAX_PATTERN_CHOICES or re.search(r"\)[*+{]", pattern):
        raise PredictorError(
            f"{key} in the adapter {adapter.name} has {pattern!r:.60}, which is too intricate; "
            "write it as several simpler patterns"
        )
    try:
        return re.compile(rf"(.*\.)?({pattern})")
    except (re.error, OverflowError) as error:
        raise adapter.damaged(f"{key} has {pattern!r:.60}, which is no regular expression") from error
