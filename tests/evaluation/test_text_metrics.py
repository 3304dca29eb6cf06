import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer

from predictor.evaluation.text_metrics import is_loop, rouge_l

WORDS = ["The", "the", "cat", "cat's", "sat,", "on", "a", "mat.", "42", "well-fed", "x_y", "!", "\n"]
SENTENCES = st.lists(st.sampled_from(WORDS), max_size=25).map(" ".join)


@settings(derandomize=True, deadline=None)
@given(SENTENCES, SENTENCES)
def test_rouge_l_equals_the_rouge_score_package_on_english(answer, target):
    expected = RougeScorer(["rougeL"]).score(target, answer)["rougeL"].fmeasure
    assert rouge_l(answer, target) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("answer", "target", "expected"),
    [
        ("我喜欢猫。", "我喜欢狗", 3 / 4),
        ("用Python写", "python", 1 / 2),
        ("ねこが好き", "いぬが好き", 3 / 5),
        ("Größe café", "größe cafe", 1 / 2),
    ],
)
def test_rouge_l_in_other_scripts(answer, target, expected):
    assert rouge_l(answer, target) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([], False),
        ([7] * 31, False),
        ([1, 2] + [7] * 32, True),
        ([99, *range(20), *range(20), *range(20), 0, 1], True),
        ([*range(40)] * 2, False),
        ([7] * 50 + [1], False),
    ],
)
def test_loops(tokens, expected):
    assert is_loop(tokens) is expected
