"""Lays options over those of a weaker source, as flags over a config."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from predictor.options.built_in import built_in_names
from predictor.options.verifier_aliases import is_alias

# Each with the value at which it asks for no sampling. One below 0 counts as 0.
SAMPLING_SETTINGS = {
    "temperature": 0,
    "top_k": 0,
    "top_p": 1,
    "min_p": 0,
    "typical_p": 1,
    "xtc_probability": 0,
    "mirostat": 0,
    "dynatemp_range": 0,
    "top_n_sigma": 0,
}
CONSTRAINTS = ("json_schema", "regex", "grammar", "choices")  # a request has one at most


def layered(weaker: Mapping[str, Any], stronger: Mapping[str, Any]) -> dict[str, Any]:
    """Checked values of both. A weaker one also gives way where it would make a stronger one void."""
    values = dict(weaker)
    asks_to_sample = any(max(stronger.get(name, off), 0) != off for name, off in SAMPLING_SETTINGS.items())
    if asks_to_sample and weaker.get("decode_strategy") == "greedy_search":
        values["decode_strategy"] = "sampling"
    if stronger.get("decode_strategy") == "sampling" and weaker.get("temperature") == 0:
        del values["temperature"]
    if any(stronger.get(name) not in (None, ()) for name in CONSTRAINTS):
        values = {name: value for name, value in values.items() if name not in CONSTRAINTS}
    if "tools" in stronger:
        values.pop("tool_choice", None)  # it was among other tools
    if "max_length" in stronger and "min_length" in weaker:
        values["min_length"] = min(weaker["min_length"], stronger["max_length"])
    if len({own.get("model_name_or_path") for own in (weaker, stronger)} - {None}) > 1:
        values.pop("revision", None)  # it is the other model's
    verifier = stronger.get("speculate_verify_strategy")
    is_ours = verifier in built_in_names("verifiers") or is_alias(verifier)
    if is_ours and weaker.get("speculate_verify_strategy") not in (None, verifier):
        values.pop("speculate_verify_options", None)  # they are the other verifier's
    return values | dict(stronger)
