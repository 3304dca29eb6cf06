"""Finds the entry of a drafter, a policy or a verifier: a built-in one's own, or one made for a plug-in."""

import functools
import importlib
from collections.abc import Mapping
from typing import Any

from predictor.arguments import (
    GenerationSettings,
)
from predictor.decoding.base import DecodingEntry
from predictor.drafters._entry import DrafterEntry
from predictor.drafters.base import Drafter
from predictor.engine.plugins import load_plugin
from predictor.errors import PredictorError
from predictor.options.built_in import built_in_names
from predictor.policies.base import DraftPolicy, PolicyEntry
from predictor.verifiers.base import Verifier, VerifierEntry


def name_of(choice: object) -> str:
    return choice if isinstance(choice, str) else getattr(choice, "__name__", type(choice).__name__)


def built_in_entry(folder: str, choice: object) -> Any:
    """The `ENTRY` of the strategy's file, or None if the choice is a plug-in."""
    return _import_entry(folder, choice) if choice in built_in_names(folder) else None


@functools.cache
def _import_entry(folder: str, name: str) -> Any:
    return importlib.import_module(f"predictor.{folder}.{name}").ENTRY


def decoding_entry(settings: GenerationSettings) -> DecodingEntry | None:
    """None for plain sampling and greedy search."""
    entry: DecodingEntry | None = built_in_entry("decoding", settings.decode_strategy)
    return entry


def drafter_entry(choice: object) -> DrafterEntry:
    entry: DrafterEntry | None = built_in_entry("drafters", choice)
    if entry:
        return entry
    drafter: Drafter = load_plugin(choice, Drafter, "speculate_method", "drafters", {})
    cap = drafter.max_step_tokens
    if not (cap is None or (isinstance(cap, int) and cap >= 1)):
        raise PredictorError(
            f"drafter {name_of(choice)} has max_step_tokens {cap!r}; make it 1 or more, or None"
        )
    _check_top_count(drafter)
    return DrafterEntry(lambda _: drafter)


def policy_entry(choice: object) -> PolicyEntry:
    entry: PolicyEntry | None = built_in_entry("policies", choice)
    return entry or PolicyEntry(
        lambda _: load_plugin(choice, DraftPolicy, "speculate_draft_policy", "policies", {})
    )


def verifier_entry(choice: object, options: Mapping[str, Any]) -> VerifierEntry:
    entry: VerifierEntry | None = built_in_entry("verifiers", choice)
    if entry and options:
        own = f" (it has {' and '.join(entry.options)})" if entry.options else ""
        raise PredictorError(
            f"{choice} takes no speculate_verify_options, but got {', '.join(map(repr, options))}; "
            f"leave them out{own}"
        )
    if entry:
        return entry
    verifier: Verifier = load_plugin(choice, Verifier, "speculate_verify_strategy", "verifiers", options)
    _check_top_count(verifier)
    return VerifierEntry(lambda _: verifier)


def _check_top_count(plugin: Drafter | Verifier) -> None:
    if not (isinstance(plugin.top_count, int) and plugin.top_count >= 1):
        raise PredictorError(f"{name_of(plugin)} has top_count {plugin.top_count!r}; make it 1 or more")
