"""Names the strategy that answers a request, for its trace."""

from __future__ import annotations

import inspect
import math
from typing import TYPE_CHECKING, Any

from predictor.engine.entries import decoding_entry, name_of
from predictor.engine.job import Job
from predictor.options.built_in import built_in_entry

if TYPE_CHECKING:
    from predictor.engine.strategies import Strategies

MOST_OPTIONS = 32
LONGEST_VALUE = 200  # characters


def strategy_of(job: Job, chosen: Strategies) -> dict[str, Any]:
    """The job has taken a step, so it has its verifier."""
    settings = job.request.settings
    if decoding_entry(settings):
        drafter, policy = settings.decode_strategy, None
    elif chosen.method == "none" or settings.speculate_max_draft_token_num == 0:
        return {"drafter": "none", "policy": None, "verifier": None, "verifier_options": {}}
    else:
        drafter, policy = name_of(chosen.method), name_of(chosen.policy_choice)
    verifier, options = _verifier_of(job)
    shown = {key[:LONGEST_VALUE]: _plain(value) for key, value in list(options.items())[:MOST_OPTIONS]}
    return {"drafter": drafter, "policy": policy, "verifier": verifier, "verifier_options": shown}


def _verifier_of(job: Job) -> tuple[str, dict[str, Any]]:
    """A built-in one's options include its defaults."""
    settings, kind = job.request.settings, type(job.verifier)
    choice, given = settings.speculate_verify_strategy, settings.speculate_verify_options
    name = choice or kind.__module__.removeprefix("predictor.verifiers.")  # a drafter may have picked it
    if not (entry := built_in_entry("verifiers", name)):
        return name_of(choice or kind), given
    parameters = inspect.signature(kind).parameters
    options = {key: parameters[key].default for key in entry.keywords if key in parameters}
    options |= entry.checked(name, given) | {key: getattr(settings, key) for key in entry.options}
    return name, {key: value for key, value in options.items() if value is not None}


def _plain(value: object) -> object:
    """A plug-in's option may be any object, and of any size."""
    if isinstance(value, str):
        return value[:LONGEST_VALUE]
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    is_small = value is None or (isinstance(value, int) and value.bit_length() < 64)
    return value if is_small else f"<{type(value).__name__}>"
