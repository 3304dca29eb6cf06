import math

import pytest

from predictor import Draft, PredictorError
from tests.scripted import Once, load, load_drafting, write_markov_model

CASES = [
    ([4.34, 1.84, 5.83, 1.93, 0.83, 0.28], None, 4),
    ([0.20, 2.62, 0.26, 0.34, 0.33, 0.49], None, 2),
    ([0.79, 0.04, 0.90, 0.41, 0.30, 1.56], None, 1),
    ([4.34, 1.84, 5.83, 1.93, 0.83, 0.28], 2, 1),
    ([4.34, 1.84, 5.83, 1.93, 0.83, 0.28], 0.1, 6),
]


def drafted(predictor):
    return predictor.generate([">"], temperature=0, max_length=8)[0].stats.drafted


@pytest.mark.parametrize(("margins", "threshold", "count"), [*CASES, ([0, 1.5, 1.49], None, 2)])
def test_the_rule(tiny_model, margins, threshold, count):
    drafter = Once(Draft(range(len(margins)), margins=margins))
    assert (
        drafted(load(tiny_model, drafter, speculate_draft_policy="margin", speculate_margin=threshold))
        == count
    )


@pytest.mark.parametrize(("margins", "threshold", "count"), CASES)
def test_a_draft_models_margins_are_its_logit_gaps(tmp_path, margins, threshold, count):
    table = {97 + i: {98 + i: 1, "?": math.exp(-margin)} for i, margin in enumerate(margins)}
    model = write_markov_model(tmp_path, table | {">": {"a": 1}})
    options = {"speculate_draft_policy": "margin", "speculate_margin": threshold}
    predictor = load_drafting(model, "draft_model", model, **options)
    (result,) = predictor.generate([">"], temperature=0, max_length=8, stop=chr(97 + min(count + 1, 6)))
    assert result.stats.drafted == count


def test_a_draft_without_margins_is_refused(tiny_model):
    with pytest.raises(PredictorError, match=r"needs Draft\.margins"):
        load(tiny_model, Once(b"ab"), speculate_draft_policy="margin").predict([">"], temperature=0)
