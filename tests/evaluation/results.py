"""Benchmark results that no model made."""

import numpy as np

from predictor import PredictorArgument
from predictor.evaluation.figures import summarise
from predictor.evaluation.recommendation import recommend


def side(config, speed, distance=0, loss=0, verifier="exact", drafter="auto", **swept):
    """`loss` is the share of plain decoding's right answers that it gets wrong."""
    return {
        "name": " ".join([config, *(f"{name}={value}" for name, value in swept.items())]),
        "baseline": "plain",
        "arguments": vars(PredictorArgument(speculate_method=drafter)),
        "config": config,
        "swept": {name: str(value) for name, value in swept.items()},
        "drafter": drafter,
        "verifier": verifier,
        "lossy": distance > 0,
        "is_noise_floor": False,
        "truth": (speed, distance, loss),
    }


def made_up_result(sides, prompts, metric="number"):
    sides, random, answers = [side("plain", 1, drafter="none"), *sides], np.random.default_rng(0), []
    for line in range(prompts):
        for own in sides:
            speed, distance, loss = own["truth"]
            answer = dict.fromkeys(("drafted", "accepted", "equals_plain", "is_loop", "undrawable", "kl"), 0)
            answer |= {"side": own["name"], "line": line, "task": "other", "token_ids": [0] * 10, "steps": 10}
            answer |= {"prefill_s": 1, "decode_s": random.uniform(0.9, 1.1) / speed, "logprob": -9}
            answer |= {"rouge_l": None, "total_variation": distance * random.uniform(0, 20), "counts": {}}
            answers.append(answer | ({"score": line % 2 * (random.random() >= loss)} if metric else {}))
    summary = summarise(answers, {own["name"]: "plain" for own in sides})
    result = {"sides": sides, "answers": answers, "summary": summary, "machine": None, "metric": metric}
    return result | {"recommendation": recommend(result, 0.05)}


def many_sides():
    """Nine verifiers, four of them swept, under each of two drafters."""
    sides = []
    for drafter, gain in (("auto", 1), ("draft_model", 0.6)):
        rules = [(name, 0, {}) for name in ("exact", "rejection", "block")]
        rules += [("top1", 0.08, {}), ("topp_window", 0.15, {})]
        rules += [("tilt", value / 30, {"strength": value}) for value in (0, 0.5, 1, 2, 4)]
        rules += [("typical", 0.2 - value / 2, {"posterior_threshold": value}) for value in (0.09, 0.3)]
        rules += [("relaxed", value / 40, {"relaxed_topk": value}) for value in (2, 4, 10)]
        rules += [("fly", 0.3 / value, {"win_len": value}) for value in (3, 6)]
        for index, (rule, distance, swept) in enumerate(rules):
            speed = 1 + gain * (0.4 + distance * (3 if rule == "tilt" else 2) + index % 3 / 50)
            sides.append(
                side(f"{drafter}/{rule}.yaml", speed, distance, distance**1.5 * 3, rule, drafter, **swept)
            )
    return sides
