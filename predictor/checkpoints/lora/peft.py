"""An adapter that Hugging Face's PEFT saved."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from predictor.checkpoints import files
from predictor.checkpoints.base import EMBEDDING, OUTPUT
from predictor.checkpoints.lora.base import Adapter, Base, Factor, Update
from predictor.checkpoints.lora.peft_experts import stacks_of
from predictor.checkpoints.naming import plainly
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
_KEY = re.compile(r"([\w.]{1,200}?)\.(lora_.*|(?:base_layer\.)?(?:weight|\w*bias))")
# PEFT wraps a module once for each of its parameters. Granite's older code has a module for each stack.
_STACK = re.compile(r"(.*\.experts)(\.(?:gate_up|down)_proj)?(?:\.base_layer)?")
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
    whole = SafetensorsWeights([path], base.families[0].transposed)
    halves: dict[str, dict[str, Factor]] = defaultdict(dict)
    for key, array in whole.stored.items():
        if base.unused.fullmatch(base.families[0].rename(own := key.removeprefix("base_model.model."))):
            continue
        match = _KEY.fullmatch(own)
        if not match or (match[2].startswith("lora_") and match[2] not in _HALVES):
            raise adapter.other_maths(f"the tensor {key!r}")
        module, ending = match.groups()
        if ending in _HALVES:
            factor = Factor.stored(key, array)
            halves[module][_HALVES[ending]] = factor.transposed() if "embedding" in ending else factor
        else:
            tensor = base.families[0].rename(f"{module}.{ending.removeprefix('base_layer.')}")
            adapter.replacements[tensor] = (whole, key)
    if base.tied_embeddings:
        _keep_tables_tied(adapter, settings)
    rank_of = _setting_by_module(adapter, settings, "r", "rank_pattern")
    alpha_of = _setting_by_module(adapter, settings, "lora_alpha", "alpha_pattern")
    pairs = {module: adapter.pair(module, own) for module, own in halves.items()}
    for target, module, update in _targets(adapter, pairs, settings, base):
        rslora = settings.get("use_rslora")
        adapter.add(module, adapter.scaled(target, update, rank_of(target), alpha_of(target), rslora))
    return adapter


def _targets(
    adapter: Adapter, pairs: dict[str, Update], settings: dict[str, Any], base: Base
) -> Iterator[tuple[str, str, Update]]:
    """Each update, after the name that PEFT's patterns are held against, and the family's for its module."""
    stacks = {key: found for key in pairs if (found := _STACK.fullmatch(base.rename(key)))}
    flat = {key: (found[1], pairs[key]) for key, found in stacks.items()}
    for key, (parameter, update) in stacks_of(adapter, flat, base, settings.get("peft_version")).items():
        target = f"{key}.weight" if stacks[key][2] else f"{key.removesuffix('.base_layer')}.{parameter}"
        yield target, f"{stacks[key][1]}.{parameter}", update
    parameters, transposed = (
        tuple(f".{own}" for own in _parameters(adapter, settings)),
        base.families[0].transposed,
    )
    for key in (key for key in pairs if key not in stacks):
        if not f".{key}.weight".endswith(parameters):
            yield key, base.rename(key), pairs[key]
            continue
        # A parameter's update is in its stored layout.
        is_turned = transposed and re.fullmatch(transposed, f"{key}.weight")
        yield f"{key}.weight", base.rename(key), pairs[key].transposed() if is_turned else pairs[key]


def _parameters(adapter: Adapter, settings: dict[str, Any]) -> list[object]:
    parameters = settings.get("target_parameters") or []
    if not isinstance(parameters, list):
        raise adapter.damaged("target_parameters is not a list")
    return parameters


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
    if trained is not None and plainly(str(trained)) not in map(plainly, base.classes):
        raise adapter.other_family(trained, base.families[0].architecture)


def _covers_every_layer(settings: dict[str, Any]) -> bool:
    targets = settings.get("target_modules") or []
    if settings.get("layers_to_transform") not in (None, []) or settings.get("exclude_modules"):
        return False
    return isinstance(targets, list) and not re.search(r"\d", f"{targets}{settings.get('target_parameters')}")


def _keep_tables_tied(adapter: Adapter, settings: dict[str, Any]) -> None:
    """A saved table stands in for both of a tied pair, unless it was trained as a copy of its own."""
    copies = settings.get("modules_to_save") or []
    tables = [table for table in (EMBEDDING, OUTPUT) if f"{table}.weight" in adapter.replacements]
    stored = {
        table: adapter.replacements[f"{table}.weight"][1].replace(".base_layer", "") for table in tables
    }
    own = [table for table in tables if stored[table].split(".")[-2] in str(copies)]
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
