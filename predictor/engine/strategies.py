"""Turns the speculation flags into a drafter and a verifier."""

import os
from collections.abc import Callable

from predictor.arguments import PredictorArgument
from predictor.drafters.base import Drafter
from predictor.drafters.inference_with_reference import InferenceWithReference
from predictor.errors import PredictorError
from predictor.plugins import load_plugin
from predictor.verifiers.base import Verifier
from predictor.verifiers.exact import Exact
from predictor.verifiers.top1 import Top1
from predictor.verifiers.topp_window import TopPWindow

STEP_TOKENS_VARIABLE = "INFER_WITH_REFERENCE_TOKENUM_THRESHOLD"


def _inference_with_reference(arguments: PredictorArgument) -> Drafter:
    step_tokens = os.environ.get(STEP_TOKENS_VARIABLE) or "128"
    if not step_tokens.isdecimal() or int(step_tokens) < 1:
        raise PredictorError(f"{STEP_TOKENS_VARIABLE} is {step_tokens!r}; set it to a whole number above 0")
    return InferenceWithReference(
        arguments.speculate_max_draft_token_num or 1,
        arguments.speculate_max_ngram_size or 1,
        int(step_tokens),
    )


DRAFTERS: dict[str, Callable[[PredictorArgument], Drafter | None]] = {
    "none": lambda _: None,
    "inference_with_reference": _inference_with_reference,
}
VERIFIERS: dict[str, Callable[[PredictorArgument], Verifier]] = {
    "exact": lambda _: Exact(),
    "top1": lambda _: Top1(),
    "topp_window": lambda a: TopPWindow(a.speculate_verify_window, a.speculate_max_candidate_len),
}


def name_of(choice: object) -> str:
    return choice if isinstance(choice, str) else getattr(choice, "__name__", type(choice).__name__)


def create_drafter(arguments: PredictorArgument) -> Drafter | None:
    choice = arguments.speculate_method
    if isinstance(choice, str) and choice in DRAFTERS:
        return DRAFTERS[choice](arguments)
    drafter = load_plugin(choice, Drafter, "speculate_method", "predictor.drafters", DRAFTERS, {})  # type: ignore[type-abstract]
    cap = drafter.max_step_tokens
    if not (cap is None or (isinstance(cap, int) and cap >= 1)):
        raise PredictorError(
            f"drafter {name_of(drafter)} has max_step_tokens {cap!r}; make it 1 or more, or None"
        )
    return drafter


def verifier_choice(arguments: PredictorArgument) -> object:
    if arguments.speculate_verify_strategy is not None:
        return arguments.speculate_verify_strategy
    if arguments.speculate_method != "inference_with_reference":
        return "exact"
    return "top1" if arguments.greedy or os.environ.get("SPECULATE_VERIFY_USE_TOPK") == "1" else "topp_window"


def create_verifier(arguments: PredictorArgument) -> Verifier:
    choice, options = verifier_choice(arguments), arguments.speculate_verify_options
    if isinstance(choice, str) and choice in VERIFIERS:
        if options:
            raise PredictorError(
                f"{choice} takes no speculate_verify_options, but got {', '.join(map(repr, options))}; "
                "leave them out (topp_window has speculate_verify_window and speculate_max_candidate_len)"
            )
        return VERIFIERS[choice](arguments)
    flag, group = "speculate_verify_strategy", "predictor.verifiers"
    verifier = load_plugin(choice, Verifier, flag, group, VERIFIERS, options)  # type: ignore[type-abstract]
    if not (isinstance(verifier.top_count, int) and verifier.top_count >= 1):
        raise PredictorError(
            f"verifier {name_of(verifier)} has top_count {verifier.top_count!r}; make it 1 or more"
        )
    return verifier
