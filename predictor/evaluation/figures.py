"""Sums answers into figures, with intervals from a bootstrap over prompts."""

import functools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from predictor.evaluation.text_metrics import repeats

RESAMPLES = 1000
COVERAGE = 0.95

Answers = Sequence[Mapping[str, Any]]
Estimate = dict[str, float | None]


@functools.lru_cache(maxsize=2)
def _resamples(count: int) -> NDArray[np.float64]:
    """[RESAMPLES, count]: how often each resample holds each prompt."""
    random = np.random.default_rng(0)
    picks = (random.integers(0, count, (count,)) for _ in range(RESAMPLES))
    return np.array([np.bincount(picked, minlength=count) for picked in picks], np.float64)


def estimate(*ratios: tuple[Sequence[float], Sequence[float]]) -> Estimate:
    """The product of ratios of sums, each over one number a prompt. All are resampled together."""
    columns = np.array(ratios, np.float64)  # [ratios, 2, prompts]
    count = columns.shape[-1]

    def statistic(sums: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.asarray(np.prod(sums[:, 0] / np.where(sums[:, 1] == 0, np.nan, sums[:, 1]), axis=0))

    value = float(statistic(columns.sum(-1)))
    if np.isnan(value) or count < 2:
        return {"value": None if np.isnan(value) else value, "low": None, "high": None}
    draws = statistic(np.einsum("rtp,sp->rts", columns, _resamples(count)))
    low, high = np.nanquantile(draws, [(1 - COVERAGE) / 2, (1 + COVERAGE) / 2])
    return {"value": value, "low": float(low), "high": float(high)}


def paired_difference(scores: Sequence[float], plain: Sequence[float]) -> Estimate:
    """The mean of `scores` less that of `plain`, each from 0 to 1 and for the same prompts.

    A bootstrap would give a few prompts that all agree an interval of no width. So this is the normal
    interval, after adding one prompt that is won and one that is lost.
    """
    if not scores:
        return {"value": None, "low": None, "high": None}
    differences = np.subtract(scores, plain, dtype=np.float64)
    padded = np.append(differences, [1, -1])
    reach = NormalDist().inv_cdf((1 + COVERAGE) / 2) * padded.std() / np.sqrt(len(padded))
    low, high = np.clip([padded.mean() - reach, padded.mean() + reach], -1, 1)
    return {"value": float(differences.mean()), "low": float(low), "high": float(high)}


def _column(answers: Answers, key: str) -> list[Any]:
    return [answer[key] for answer in answers]


def _speed(answers: Answers) -> tuple[list[float], list[float]]:
    return [len(answer["token_ids"]) - 1 for answer in answers], _column(answers, "decode_s")


def _end_to_end(answers: Answers) -> tuple[list[float], list[float]]:
    seconds = [answer["prefill_s"] + answer["decode_s"] for answer in answers]
    return [len(answer["token_ids"]) for answer in answers], seconds


def _known(answers: Answers, key: str) -> list[float]:
    return [value for value in _column(answers, key) if value is not None]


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
        "end_to_end_tokens_per_s": estimate(_end_to_end(answers)),
        "end_to_end_speed_up": estimate(_end_to_end(answers), _end_to_end(plain)[::-1]),
        "cut_by_limit": sum(answer.get("finish_reason") == "length" for answer in answers),
    }
    if "logprob" in answers[0]:
        rouge = _known(answers, "rouge_l")
        figures["mean_logprob"] = estimate((_column(answers, "logprob"), lengths))
        figures["undrawable_share"] = estimate((_column(answers, "undrawable"), lengths))
        figures["rouge_l"] = estimate((rouge, [1] * len(rouge)))
    if "counts" in answers[0]:
        figures["total_variation"] = estimate((_column(answers, "total_variation"), lengths))
        figures["kl"] = estimate((_column(answers, "kl"), lengths))
        repeated, runs = zip(*map(repeats, _column(answers, "token_ids")), strict=True)
        figures["repetition"] = estimate((repeated, runs))
        figures["counts"] = dict(sum(map(Counter, _column(answers, "counts")), Counter[str]()).most_common())
    if "score" in answers[0]:
        scores = _known(answers, "score")
        figures["scored_prompts"] = len(scores)
        figures["accuracy"] = estimate((scores, [1] * len(scores)))
        figures["accuracy_difference"] = paired_difference(scores, _known(plain, "score"))
        if scores and answers is plain:
            figures["accuracy_difference"] = {"value": 0.0, "low": 0.0, "high": 0.0}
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
