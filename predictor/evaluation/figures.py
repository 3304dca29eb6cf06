"""Sums answers into figures, with intervals from a bootstrap over prompts."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

RESAMPLES = 1000
COVERAGE = 0.95

Answers = Sequence[Mapping[str, Any]]
Estimate = dict[str, float | None]


def estimate(*ratios: tuple[Sequence[float], Sequence[float]]) -> Estimate:
    """The product of ratios of sums, each over one number a prompt. All are resampled together."""
    columns = np.array(ratios, np.float64)  # [ratios, 2, prompts]
    count = columns.shape[-1]

    def statistic(picked: NDArray[np.int64]) -> float:
        sums = columns[..., picked].sum(-1)
        return float(np.prod(sums[:, 0] / sums[:, 1])) if sums[:, 1].all() else np.nan

    value = statistic(np.arange(count))
    if np.isnan(value) or count < 2:
        return {"value": None if np.isnan(value) else value, "low": None, "high": None}
    random = np.random.default_rng(0)
    draws = [statistic(random.integers(0, count, (count,))) for _ in range(RESAMPLES)]
    low, high = np.nanquantile(draws, [(1 - COVERAGE) / 2, (1 + COVERAGE) / 2])
    return {"value": value, "low": float(low), "high": float(high)}


def _column(answers: Answers, key: str) -> list[Any]:
    return [answer[key] for answer in answers]


def _speed(answers: Answers) -> tuple[list[float], list[float]]:
    return [len(answer["token_ids"]) - 1 for answer in answers], _column(answers, "decode_s")


def _figures(answers: Answers, plain: Answers) -> dict[str, Any]:
    lengths, ones = [len(answer["token_ids"]) for answer in answers], [1] * len(answers)
    plain_tokens, plain_seconds = _speed(plain)
    figures = {
        "prompts": len(answers),
        "equal_to_plain": sum(_column(answers, "equals_plain")),
        "loops": sum(_column(answers, "is_loop")),
        "tokens_per_s": estimate(_speed(answers)),
        "first_token_s": estimate((_column(answers, "prefill_s"), ones)),
        "tokens_per_step": estimate((lengths, _column(answers, "steps"))),
        "acceptance": estimate((_column(answers, "accepted"), _column(answers, "drafted"))),
        "speed_up": estimate(_speed(answers), (plain_seconds, plain_tokens)),
        "length": estimate((lengths, ones)),
    }
    if "logprob" in answers[0]:
        rouge = [score for score in _column(answers, "rouge_l") if score is not None]
        figures["mean_logprob"] = estimate((_column(answers, "logprob"), lengths))
        figures["undrawable_share"] = estimate((_column(answers, "undrawable"), lengths))
        figures["rouge_l"] = estimate((rouge, [1] * len(rouge)))
    return figures


def summarise(answers: Answers, baselines: Mapping[str, str]) -> list[dict[str, Any]]:
    """One entry for each task and side, then each side over all tasks, with a task of None."""
    groups: dict[tuple[str | None, str], list[Mapping[str, Any]]] = defaultdict(list)
    for answer in answers:
        groups[answer["task"], answer["side"]].append(answer)
        groups[None, answer["side"]].append(answer)
    tasks = list(dict.fromkeys(_column(answers, "task")))
    return [
        {"task": task, "side": side, **_figures(groups[task, side], groups[task, baseline])}
        for task in [*(tasks if len(tasks) > 1 else []), None]
        for side, baseline in baselines.items()
    ]
