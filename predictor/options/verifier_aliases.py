"""FastDeploy's names for verifiers, as values of speculate_verify_strategy."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from predictor.errors import PredictorError

# Each with our verifier, and the options that make it that rule.
VERIFIER_ALIASES: dict[str, tuple[str, dict[str, Any]]] = {
    "topp": ("topp_window", {}),
    "greedy": ("relaxed", {"relaxed_topk": 1}),
    "target_match": ("exact", {}),
}


@functools.cache
def is_installed(name: str) -> bool:
    """Whether a plug-in's entry point has this name. Cached, since a server asks for each request."""
    from importlib.metadata import entry_points  # slow to import, and seldom needed

    return name in entry_points(group="predictor.verifiers").names


def is_alias(choice: object) -> bool:
    return isinstance(choice, str) and choice.lower() in VERIFIER_ALIASES and not is_installed(choice)


def meaning_of(alias: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Our options for it. `given` are the speculate_verify_options beside it."""
    verifier, options = VERIFIER_ALIASES[alias.lower()]
    if others := [key for key, value in given.items() if value is not None and value != options.get(key)]:
        mend = f", or use {verifier}" if options else ""
        raise PredictorError(
            f"speculate_verify_strategy {alias} takes no speculate_verify_options, "
            f"but got {', '.join(map(repr, others)):.200}; leave them out{mend}"
        )
    return {"speculate_verify_strategy": verifier, "speculate_verify_options": dict(options)}


def without_alias(request: Mapping[str, Any]) -> dict[str, Any]:
    """A request's own checked settings, with our name for its verifier."""
    choice = request.get("speculate_verify_strategy")
    if choice not in VERIFIER_ALIASES:
        return dict(request)
    if is_installed(choice):
        raise PredictorError(
            f"speculate_verify_strategy {choice} is an installed plug-in, which a request can't name; "
            f"choose it when the model loads, or use {VERIFIER_ALIASES[choice][0]}"
        )
    return {**request, **meaning_of(choice, request.get("speculate_verify_options", {}))}
