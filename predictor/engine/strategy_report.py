"""What the chosen strategies mean for the answers: the start-up line, and what a resumed run must keep."""

import json
from typing import Any

from predictor.arguments import DRAFT_SETTINGS
from predictor.engine.entries import decoding_entry, name_of
from predictor.engine.strategies import Strategies


def describe(chosen: Strategies) -> str:
    arguments, effect = chosen.arguments, _effect(chosen)
    options = arguments.speculate_verify_options if chosen.verifier_entry.keywords else {}
    values = "".join(f", {key} {value}" for key, value in options.items())
    verified = f"verified by {name_of(chosen.verifier_choice)}{values} ({effect})"
    if decoding := decoding_entry(arguments):
        is_own = chosen.verifier_choice is decoding.verifier
        return (
            f"{decoding.drafts}, {decoding.acceptance} ({effect})"
            if is_own
            else f"{decoding.drafts} {verified}"
        )
    if chosen.method == "none":
        return "no speculation"
    line = name_of(chosen.method)
    if arguments.draft_model_name_or_path:
        line += f" with {arguments.draft_model_name_or_path}" + (
            f" ({chosen.head.kind})" if chosen.head else ""
        )
    elif chosen.head:
        line += " with the model's MTP layer"
    if chosen.policy_entry.cuts:
        line += f", sized by {name_of(chosen.policy_choice)},"
    given, caveat = chosen.settled(arguments).speculate_max_draft_token_num, chosen.verifier_entry.caveat
    note = caveat and caveat(arguments, chosen.usual_length if given is None else given)
    return f"{line} {verified}; {note}" if note else f"{line} {verified}"


def answer_identity(chosen: Strategies) -> dict[str, Any]:
    """The choices that decide the text."""
    if not chosen.is_isolated:
        return {"speculate_verify_strategy": "exact"}
    settled = chosen.settled(chosen.arguments)
    names = [
        "mask_token_id",
        "speculate_max_ngram_size",
        "draft_model_name_or_path",
        "draft_model_quant_type",
        *DRAFT_SETTINGS,
        *chosen.policy_entry.options,
        *chosen.verifier_entry.options,
    ]
    keywords = {
        name: getattr(chosen.arguments, name)
        for name in ("speculate_drafter_options", "speculate_policy_options")
    }
    keywords = {name: own for name, own in keywords.items() if own}  # a record of version 1 has neither
    keywords["speculate_verify_options"] = chosen.arguments.speculate_verify_options
    return {
        "speculate_verify_strategy": name_of(chosen.verifier_choice),
        "speculate_method": name_of(chosen.method),
        "speculate_draft_policy": name_of(chosen.policy_choice),
        **{name: json.dumps(own, sort_keys=True, default=repr) for name, own in keywords.items()},
        **{name: getattr(settled, name) for name in names},
    }


def _effect(chosen: Strategies) -> str:
    if chosen.is_isolated:
        return "lossy: it may change the text" if chosen.verifier.lossy else "lossless in distribution"
    return "lossless: the text of plain decoding" if chosen.is_batch_invariant else "lossless up to rounding"
