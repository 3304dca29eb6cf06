import numpy as np
import pytest

from predictor import PredictorArgument
from predictor.engine.explaining import Account
from predictor.evaluation.accuracy import Metric
from predictor.evaluation.distance import Distance
from predictor.evaluation.figures import paired_difference
from predictor.evaluation.recommendation import recommend
from predictor.evaluation.tables import render
from tests.evaluation.results import made_up_result, side


@pytest.mark.parametrize(
    ("metric", "answer", "target", "score"),
    [
        ("number", "3 boxes hold 1,234,567.50 in all.", "#### 1234567.5", 1),
        ("number", "It is 18.", "18.0", 1),
        ("number", "a loss: -$5", "\u22125", 1),
        ("number", "答案是-5", "-5", 1),
        ("number", "-5", "5", 0),
        ("number", "pages 3-5", "5", 1),
        ("number", "1,2,3", "3", 1),
        ("number", "about .5", "0.5", 1),
        ("number", "none", "0", 0),
        ("exact", " Paris\n", "Paris", 1),
        ("exact", "Paris.", "Paris", 0),
        ("contains", "In NEW\nyork.", "New York", 1),
        ("contains", "123", "12", 0),
        ("contains", "在北京市", "北京", 1),
        ("rouge_l", "a b", "a c", 0.5),
    ],
)
def test_metrics(metric, answer, target, score):
    assert Metric(metric).score(answer, target) == score


def test_a_distance_counts_only_emitted_tokens_and_unknowns_stay_unknown():
    distance = Distance()
    distance.add(Account({}, [0.25, 0.5, 0], [0.5, 0.25, 1]), 2)
    assert (distance.undrawable, distance.total_variation, distance.kl) == (0, 0.5, 0)
    distance.add(Account({}, [0], [1]), 1)
    assert (distance.undrawable, distance.total_variation, distance.kl) == (1, 1.5, None)
    distance.add(Account({}, None, None), 1)
    distance.add(Account({}, [1], [1]), 1)
    assert (distance.undrawable, distance.total_variation) == (None, None)


@pytest.mark.parametrize("prompts", [10, 200])
def test_the_paired_interval_covers_the_truth(prompts):
    random, covered = np.random.default_rng(0), 0
    for _ in range(1000):
        plain = random.random(prompts) < 0.5
        found = paired_difference(list(plain & (random.random(prompts) < 0.8)), list(plain))
        covered += found["low"] <= -0.1 <= found["high"]
    assert covered >= 930


@pytest.mark.parametrize(("prompts", "best"), [(3, "exact"), (53, "exact"), (54, "mild")])
def test_a_lossy_side_needs_enough_prompts(prompts, best):
    sides = [side("exact", 1.5), side("mild", 2, distance=0.01), side("harsh", 3, distance=0.3, loss=1)]
    result = made_up_result(sides, prompts)
    assert result["recommendation"]["side"] == best
    assert ("sample is too small" in render(result)) == (best == "exact")


def test_without_a_metric_only_lossless_sides_qualify():
    result = made_up_result([side("slow", 0.5), side("mild", 2, distance=0.01)], 99, metric=None)
    assert (result["recommendation"]["side"], result["recommendation"]["undecided"]) == ("plain", ["mild"])
    assert "Give --metric" in render(result)


@pytest.mark.parametrize(
    ("change", "best"), [({"quant_type": "weight_only_int4"}, "plain"), ({"batch_size": 2}, "own")]
)
def test_another_model_counts_as_lossy(change, best):
    result = made_up_result([side("own", 2)], 3)
    result["sides"][1] |= {
        "baseline": "own",
        "arguments": vars(PredictorArgument(speculate_method="none", **change)),
    }
    assert recommend(result, 0.05)["side"] == best
