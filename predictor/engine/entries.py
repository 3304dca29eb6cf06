"""Finds the entry of a drafter, a policy or a verifier: a built-in one's own, or one made for a plug-in."""

from collections.abc import Mapping
from typing import Any

from predictor.arguments import GenerationSettings
from predictor.decoding.base import DecodingEntry
from predictor.drafters._entry import DrafterEntry
from predictor.drafters.base import Drafter
from predictor.engine.plugins import blame, load_plugin
from predictor.errors import PredictorError
from predictor.options.built_in import built_in_entry
from predictor.policies.base import DraftPolicy, PolicyEntry
from predictor.runtime.model_info import ModelInfo
from predictor.verifiers.base import Verifier, VerifierEntry


def name_of(choice: object) -> str:
    return choice if isinstance(choice, str) else getattr(choice, "__name__", type(choice).__name__)


def decoding_entry(settings: GenerationSettings) -> DecodingEntry | None:
    """None for plain sampling and greedy search."""
    entry: DecodingEntry | None = built_in_entry("decoding", settings.decode_strategy)
    return entry


def drafter_entry(choice: object, options: Mapping[str, Any]) -> DrafterEntry:
    entry: DrafterEntry | None = built_in_entry("drafters", choice)
    if entry:
        _refuse_options(choice, "speculate_drafter_options", {} if choice == "none" else options)
        return entry
    drafter: Drafter = load_plugin(choice, Drafter, "speculate_method", "drafters", options)
    cap = drafter.max_step_tokens
    if not (cap is None or (isinstance(cap, int) and cap >= 1)):
        raise PredictorError(
            f"drafter {name_of(choice)} has max_step_tokens {cap!r}; make it 1 or more, or None"
        )
    _check_top_count(drafter)
    return DrafterEntry(lambda _: drafter)


def policy_entry(choice: object, options: Mapping[str, Any]) -> PolicyEntry:
    entry: PolicyEntry | None = built_in_entry("policies", choice)
    _refuse_options(choice, "speculate_policy_options", options if entry else {})
    return entry or PolicyEntry(
        lambda _: load_plugin(choice, DraftPolicy, "speculate_draft_policy", "policies", options)
    )


def verifier_entry(choice: object, options: Mapping[str, Any]) -> VerifierEntry:
    entry: VerifierEntry | None = built_in_entry("verifiers", choice)
    if entry:
        entry.checked(str(choice), options)
        return entry
    verifier = load_verifier(choice, options)
    return VerifierEntry(lambda _: verifier)


def load_verifier(choice: object, options: Mapping[str, Any]) -> Verifier:
    verifier: Verifier = load_plugin(choice, Verifier, "speculate_verify_strategy", "verifiers", options)
    _check_top_count(verifier)
    return verifier


def introduce(model: ModelInfo, *plugins: Drafter | DraftPolicy | Verifier | None) -> None:
    for plugin in plugins:
        with blame(f"{name_of(plugin)} failed", "mend its on_model_loaded method"):
            if plugin is not None:
                plugin.on_model_loaded(model)


def _refuse_options(choice: object, flag: str, options: Mapping[str, Any]) -> None:
    if options:
        raise PredictorError(f"{choice} is built in, and takes no {flag}; leave them out")


def _check_top_count(plugin: Drafter | Verifier) -> None:
    if not (isinstance(plugin.top_count, int) and plugin.top_count >= 1):
        raise PredictorError(f"{name_of(plugin)} has top_count {plugin.top_count!r}; make it 1 or more")
