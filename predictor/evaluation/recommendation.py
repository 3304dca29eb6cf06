"""Picks the fastest side whose quality can't be told from plain decoding's."""

from collections.abc import Mapping
from typing import Any

from predictor.arguments import PredictorArgument
from predictor.evaluation.figures import paired_difference
from predictor.options.declaration import options_of

QUALIFYING = ("lossless", "same", "better")

_DECIDING = [
    name
    for name, option in options_of(PredictorArgument).items()
    if option.effect == "answer" and name != "seed"
]


def recommend(result: Mapping[str, Any], margin: float) -> dict[str, Any]:
    """All sides are held against the first plain one, so another model or temperature counts as lossy."""
    sides = {side["name"]: side for side in result["sides"]}
    scores: dict[str, list[float]] = {name: [] for name in sides}
    for answer in result["answers"]:
        if answer.get("score") is not None:
            scores[answer["side"]].append(answer["score"])
    plain, verdicts = result["sides"][0], {}
    for name, side in sides.items():
        if side["is_noise_floor"]:
            continue
        own = sides[side["baseline"]]["arguments"]
        if not side["lossy"] and all(own[key] == plain["arguments"][key] for key in _DECIDING):
            verdicts[name] = "lossless"
        else:
            verdicts[name] = _verdict(paired_difference(scores[name], scores[plain["name"]]), margin)
    overall = {entry["side"]: entry for entry in result["summary"] if entry["task"] is None}
    # An answer of one token has no decoding speed.
    decodes = all(entry["tokens_per_s"]["value"] for entry in overall.values())
    speed = "tokens_per_s" if decodes else "end_to_end_tokens_per_s"
    ranked = sorted(verdicts, key=lambda name: -overall[name][speed]["value"])
    best = next(name for name in ranked if verdicts[name] in QUALIFYING)
    return {
        "side": best,
        "speed_up": overall[best][speed]["value"] / overall[plain["name"]][speed]["value"],
        "margin": margin,
        "scored_prompts": len(scores[best]),
        "verdicts": verdicts,
        "undecided": [name for name in ranked[: ranked.index(best)] if verdicts[name] != "worse"],
    }


def _verdict(difference: Mapping[str, float | None], margin: float) -> str:
    low, high = difference["low"], difference["high"]
    if low is None or high is None:
        return "unmeasured"
    if high < 0:
        return "worse"
    return "better" if low > 0 else "same" if low >= -margin else "too few prompts"
