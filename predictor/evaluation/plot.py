"""A benchmark's result as a picture. Importing this needs the `plot` extra."""

import io
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from predictor.evaluation.curves import Curve, brief, curves_by_drafter
from predictor.evaluation.plot_labels import Label, place_labels
from predictor.evaluation.tables import ALL_TASKS

MOST_TASKS = 12
MOST_BARS = 10  # sides; there are no more colours
MOST_LEGEND_ROWS = 24
LONGEST_LABEL = 40
COLOURS = (
    *("#1f77b4", "#e66f00", "#2ca02c", "#d62728", "#9467bd", "#8c564b"),
    *("#d6409f", "#0a9aa8", "#8f8f00", "#24307a", "#00654a", "#666666"),
)
MARKERS = "osD^vP<X>h"
TITLES = {
    "accuracy": "accuracy",
    "mean_logprob": "mean log-probability",
    "total_variation": "total variation from plain decoding, per token (square-root scale)",
}

Styles = Sequence[tuple[str, str]]  # a colour and a marker for each curve


def plot_png(result: Mapping[str, Any], details: bool = True) -> bytes:
    """`result` is what a result file holds. Without `details`, only the curves are drawn, if it has any."""
    picture = io.BytesIO()
    # Names of tasks and files are plain text, and the font may lack some of their characters.
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        _figure(result, details).savefig(picture, format="png")
    return picture.getvalue()


def _figure(result: Mapping[str, Any], details: bool) -> Figure:
    has_quality = "mean_logprob" in result["summary"][0]
    groups = curves_by_drafter(result["sides"]) if has_quality else {}
    heights = [5.5] * len(groups) + [4.0] * (details or not groups)
    figure = Figure(figsize=(15 if groups else 11, sum(heights)), dpi=110, layout="constrained")
    FigureCanvasAgg(figure)
    grid = figure.add_gridspec(len(heights), 2, height_ratios=heights)
    labels: dict[Axes, list[Label]] = {}
    keys = ["accuracy" if result.get("metric") else "mean_logprob", "total_variation"]
    verifiers = list(dict.fromkeys(curve.verifier for curves in groups.values() for curve in curves))
    for row, (drafter, curves) in enumerate(groups.items()):
        styles, above = _styles(curves, verifiers), figure.axes[:2] if row else [None, None]
        left = figure.add_subplot(grid[row, 0], sharex=above[0])
        right = figure.add_subplot(grid[row, 1], sharex=above[1], sharey=left)
        for axes, key in zip((left, right), keys, strict=True):
            labels[axes] = _trade_off(axes, result, key, curves, styles)
            axes.set_title(f"Drafts from {_short(drafter, 70)}" if drafter else "", loc="left")
        _legend(right, curves, styles)
    if len(heights) > len(groups):
        _speed(figure.add_subplot(grid[-1, 0]), result["summary"], [side["name"] for side in result["sides"]])
        if result["machine"]:
            _pass_cost(figure.add_subplot(grid[-1, 1]), result["machine"]["passes"])
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    for axes, own in labels.items():
        place_labels(axes, own)
    return figure


def _short(label: str, longest: int = LONGEST_LABEL) -> str:
    printable = "".join(letter if letter.isprintable() else " " for letter in label)
    return printable if len(label) <= longest else "..." + printable[-longest:]


def _styles(curves: Sequence[Curve], verifiers: Sequence[str]) -> Styles:
    """Where verifiers are compared, each keeps its colour in all panels, and its curves differ by marker."""
    if len(verifiers) == 1:
        return [(COLOURS[i % len(COLOURS)], MARKERS[i % len(MARKERS)]) for i in range(len(curves))]
    names = [curve.verifier for curve in curves]
    return [
        (COLOURS[verifiers.index(name) % len(COLOURS)], MARKERS[names[:index].count(name) % len(MARKERS)])
        for index, name in enumerate(names)
    ]


def _trade_off(
    axes: Axes, result: Mapping[str, Any], key: str, curves: Sequence[Curve], styles: Styles
) -> list[Label]:
    """Speed-up against one figure. A side that lacks either is left out."""
    overall = {
        entry["side"]: (entry[key], entry["speed_up"])
        for entry in result["summary"]
        if entry["task"] is None
        and key in entry
        and None not in (entry[key]["value"], entry["speed_up"]["value"])
    }
    spots = {side: (x["value"], y["value"]) for side, (x, y) in overall.items()}
    labels, plain = [], result["sides"][0]["name"]
    for curve, (colour, marker) in zip(curves, styles, strict=True):
        points = [point for point in curve.points if point.side in spots]
        if not points:
            continue
        axes.plot(*zip(*(spots[point.side] for point in points), strict=True), marker=marker, color=colour)
        for point in points:
            x, y = overall[point.side]
            if None not in (x["low"], y["low"]):
                faint: dict[str, Any] = {"color": colour, "alpha": 0.18, "linewidth": 1, "zorder": 1}
                axes.plot([x["low"], x["high"]], [y["value"]] * 2, **faint)
                axes.plot([x["value"]] * 2, [y["low"], y["high"]], **faint)
        labels += [Label(point.value, spots[point.side], colour, False) for point in points]
        labels.append(Label(_short(curve.label), spots[points[-1].side], colour, True))
    if plain in spots:
        axes.plot(*spots[plain], "k*", markersize=11)
        axes.axvline(spots[plain][0], color="black", linewidth=0.6, linestyle=":")
        axes.axhline(1, color="black", linewidth=0.6, linestyle=":")
        labels.append(Label("plain", spots[plain], "black", True))
    best = result.get("recommendation", {}).get("side")
    if best in spots and any(point.side == best for curve in curves for point in curve.points):
        axes.plot(*spots[best], "ko", markersize=14, fillstyle="none")
    axes.set(xlabel=TITLES[key], ylabel="speed-up")
    axes.margins(0.08)
    if key == "accuracy":
        axes.set_xlabel(f"accuracy ({_short(result['metric'])})")
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    if key == "total_variation":
        _square_root_scale(axes, max([0.01, *(x["high"] or x["value"] for x, _ in overall.values())]))
    return labels


def _square_root_scale(axes: Axes, most: float) -> None:
    """It spreads the settings near 0, among which the choice is made."""
    axes.set_xscale("function", functions=(lambda x: np.sign(x) * np.abs(x) ** 0.5, lambda x: x * np.abs(x)))
    ticks = [0.0]
    for tick in (0.001, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 1):
        if tick**0.5 - ticks[-1] ** 0.5 > most**0.5 / 11:  # room for its label
            ticks.append(tick)
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_xlim(-most / 40, most * 1.15)


def _legend(axes: Axes, curves: Sequence[Curve], styles: Styles) -> None:
    entries = [
        (
            Line2D([], [], color=colour, marker=marker, linestyle="-" if curve.follows else ""),
            _short(curve.label) + (f": {_short(brief(curve.follows))}" if curve.follows else ""),
        )
        for curve, (colour, marker) in zip(curves, styles, strict=True)
    ][:MOST_LEGEND_ROWS]
    entries.append(
        (
            Line2D([], [], color="black", marker="o", markersize=11, fillstyle="none", linestyle=""),
            "recommended",
        )
    )
    entries.append((Line2D([], [], color="black", alpha=0.2, linewidth=1), "95% interval"))
    axes.legend(
        *zip(*entries, strict=True), loc="upper left", bbox_to_anchor=(1, 1), fontsize=8, frameon=False
    )


def _speed(axes: Axes, summary: Sequence[Mapping[str, Any]], sides: Sequence[str]) -> None:
    tasks = [*list(dict.fromkeys(entry["task"] for entry in summary if entry["task"]))[:MOST_TASKS], None]
    speeds = {(entry["task"], entry["side"]): entry["tokens_per_s"]["value"] or 0 for entry in summary}
    axes.set_title("Decoding speed")
    if len(sides) > MOST_BARS:
        shown = [*sorted(sides[1:], key=lambda side: -speeds[None, side])[:MOST_BARS], sides[0]]
        axes.bar_label(
            axes.barh(range(len(shown)), [speeds[None, side] for side in shown], color="#c9d7e6"),
            fmt="%.1f",
            padding=2,
            fontsize=8,
        )
        for place, side in enumerate(shown):
            axes.annotate(
                _short(side, 58), (0, place), (4, 0), textcoords="offset points", va="center", fontsize=8
            )
        axes.set(title=f"The {MOST_BARS} fastest sides", xlabel="tokens a second", yticks=[])
        axes.invert_yaxis()
        axes.margins(x=0.1)
        return
    width, bars = 0.8 / len(sides), []
    for index, side in enumerate(sides):
        places = [place - 0.4 + (index + 0.5) * width for place in range(len(tasks))]
        bars.append(axes.bar(places, [speeds[task, side] for task in tasks], width, color=f"C{index}"))
    axes.set_xticks(range(len(tasks)), [_short(task or ALL_TASKS) for task in tasks], rotation=25, ha="right")
    axes.set(ylabel="tokens a second", ylim=(0, max(speeds.values()) * (1.1 + 0.05 * len(sides)) or 1))
    axes.legend(bars, [_short(side) for side in sides], loc="upper left", ncols=2, fontsize=8, frameon=False)


def _pass_cost(axes: Axes, passes: Sequence[Mapping[str, float]]) -> None:
    rows = [entry["rows"] for entry in passes]
    axes.plot(rows, [entry["cost"] for entry in passes], "o-", color="black")
    axes.set(title="Cost of a pass", xlabel="rows", ylabel="time over one row's", xticks=rows)
    axes.set_ylim(bottom=0)
