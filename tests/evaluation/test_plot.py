import itertools
import json
from pathlib import Path

import pytest
from matplotlib.text import Text

from predictor.evaluation import plot
from predictor.evaluation.curves import curves_by_drafter
from tests.evaluation.results import made_up_result, many_sides, side


def test_a_curve_follows_the_last_name_with_numbers():
    sides = [
        side("auto", 1, top_k=k, strength=strength, speculate_verify_strategy="tilt")
        for k in (2, 3)
        for strength in (10, 9)
    ]
    (curves,) = curves_by_drafter([*sides, side("auto", 1, speculate_verify_strategy="top1")]).values()
    assert [(curve.label, [point.value for point in curve.points]) for curve in curves] == [
        ("top_k=2 tilt", ["9", "10"]),
        ("top_k=3 tilt", ["9", "10"]),
        ("top1", [""]),
    ]


def test_no_label_covers_another_among_many_sides():
    figure = plot._figure(made_up_result(many_sides(), 200), details=False)
    figure.draw_without_rendering()
    assert [axes.get_title("left") for axes in figure.axes[::2]] == [
        "Drafts from auto",
        "Drafts from draft_model",
    ]
    for axes in figure.axes:
        assert {"tilt", "0.5", "top1", "plain"} <= {text.get_text() for text in axes.texts}
        boxes = [Text.get_window_extent(text).padded(-1) for text in axes.texts]
        assert not any(first.overlaps(second) for first, second in itertools.combinations(boxes, 2))


@pytest.mark.parametrize("path", sorted(Path(__file__).parents[1].glob("promises/stored/*/bench.json")))
def test_a_released_result_file_can_be_drawn(path):
    assert plot.plot_png(json.loads(path.read_text(encoding="utf-8"))).startswith(b"\x89PNG")
