import numpy as np
import pytest
from scipy.stats import bootstrap

from predictor.evaluation.figures import estimate, summarise
from predictor.evaluation.tables import markdown_table


def answer(side, task, length, seconds):
    counts = {"steps": length, "drafted": 0, "accepted": 0, "equals_plain": True, "is_loop": False}
    return {
        "side": side,
        "task": task,
        "token_ids": [0] * length,
        "decode_s": seconds,
        "prefill_s": 9,
    } | counts


def test_speed_is_all_tokens_after_the_first_over_all_decode_time():
    answers = [answer("plain", "a", 11, 1), answer("x", "a", 11, 0.5)]
    answers += [answer("plain", "b", 3, 3), answer("x", "b", 3, 0.5)]
    summary = {(e["task"], e["side"]): e for e in summarise(answers, {"plain": "plain", "x": "plain"})}
    assert summary[None, "plain"]["tokens_per_s"]["value"] == 3
    assert [summary[task, "x"]["speed_up"]["value"] for task in ("a", "b", None)] == pytest.approx([2, 6, 4])
    assert summary[None, "plain"]["speed_up"] == pytest.approx({"value": 1, "low": 1, "high": 1})
    assert summary[None, "x"]["acceptance"]["value"] is None


def test_intervals_repeat_and_agree_with_scipy():
    random = np.random.default_rng(1)
    above, below = random.uniform(1, 9, (2, 60))
    ours = estimate((above, below))
    theirs = bootstrap(
        (above, below), lambda a, b, axis: a.sum(axis) / b.sum(axis), paired=True, method="percentile"
    ).confidence_interval
    assert (ours["low"], ours["high"]) == pytest.approx(tuple(theirs), rel=0.04)
    assert ours == estimate((above, below))


def test_a_cell_stays_text():
    assert markdown_table(["a"], [["x|<b>\ny"]]).splitlines()[2] == r"| x\|\<b> y |"
