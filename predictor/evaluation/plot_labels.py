"""Puts labels beside a plot's points, where they hide the least. Importing this needs the `plot` extra."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.transforms import Bbox

GAPS = (6, 12, 22, 34, 48)  # in points, from a point to its label
DIRECTIONS = [(math.cos(turn * math.pi / 6), math.sin(turn * math.pi / 6)) for turn in range(12)]


class Label(NamedTuple):
    text: str
    point: tuple[float, float]
    colour: str
    is_name: bool


def place_labels(axes: Axes, labels: Sequence[Label]) -> None:
    """The layout must be final, as places are chosen in pixels. A far label gets a line to its point."""
    scale, frame = axes.figure.dpi / 72, axes.get_window_extent()
    spots = axes.transData.transform(np.array([label.point for label in labels]).reshape(-1, 2))
    taken = [np.concatenate([spot - 4 * scale, spot + 4 * scale]) for spot in spots]  # x0, y0, x1, y1
    strokes = _strokes(axes)
    for label, spot in sorted(zip(labels, spots, strict=True), key=lambda pair: pair[0].is_name):
        if not label.text:
            continue
        size, weight = (9, "bold") if label.is_name else (8, "normal")
        text = axes.text(0, 0, label.text, fontsize=size, fontweight=weight)
        half = np.array(text.get_window_extent().size) / 2 + 1
        text.remove()
        places = [
            (gap, spot + np.array(way) * gap * scale + np.clip(np.array(way) * 2, -1, 1) * half)
            for gap in GAPS
            for way in DIRECTIONS
        ]
        boxes = np.array([*taken, *strokes])
        costs = [_hidden(centre - half, centre + half, boxes, frame) + gap for gap, centre in places]
        gap, centre = places[int(np.argmin(costs))]
        taken.append(np.concatenate([centre - half, centre + half]))
        line = {"arrowstyle": "-", "color": label.colour, "linewidth": 0.5, "shrinkA": 0, "shrinkB": 3}
        axes.annotate(
            label.text,
            label.point,
            tuple((centre - spot) / scale),
            textcoords="offset points",
            ha="center",
            va="center",
            color=label.colour,
            fontsize=size,
            fontweight=weight,
            bbox={"facecolor": "white", "edgecolor": "none", "alpha": 0.6, "pad": 0},
            arrowprops=line if gap > GAPS[0] else None,
        )


def _strokes(axes: Axes) -> list[np.ndarray]:
    """Small boxes along the curves, which are the lines that have markers."""
    boxes = []
    for line in axes.get_lines():
        corners = axes.transData.transform(line.get_xydata()) if line.get_marker() != "None" else ()
        for start, end in itertools.pairwise(corners):
            spots = np.linspace(start, end, int(np.linalg.norm(end - start)) // 3 + 1)
            boxes += list(np.hstack([spots - 1.5, spots + 1.5]))
    return boxes


def _hidden(low: np.ndarray, high: np.ndarray, taken: np.ndarray, frame: Bbox) -> float:
    """The area of a box that covers others, with that outside the frame counted more."""
    covered = (np.minimum(high, taken[:, 2:]) - np.maximum(low, taken[:, :2])).clip(0).prod(1).sum()
    inside = (np.minimum(high, frame.max) - np.maximum(low, frame.min)).clip(0).prod()
    return float(covered + 4 * ((high - low).prod() - inside))
