"""A benchmark's result as a picture. Importing this needs the `plot` extra."""

import io
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from predictor.evaluation.tables import ALL_TASKS

MOST_TASKS = 12
LONGEST_LABEL = 40


def plot_png(result: Mapping[str, Any]) -> bytes:
    summary, picture = result["summary"], io.BytesIO()
    has_quality = "mean_logprob" in summary[0]
    # Names of tasks and files are plain text, and the font may lack some of their characters.
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(15 if has_quality else 11, 5), layout="constrained")
        widths = [3] + [2] * (has_quality + bool(result["machine"]))
        (axes,) = figure.subplots(1, len(widths), width_ratios=widths, squeeze=False)
        sides = [side["name"] for side in result["sides"]]
        bars = _speed(axes[0], summary, sides)
        if result["machine"]:
            _pass_cost(axes[-1], result["machine"]["passes"])
        if has_quality:
            _quality(axes[1], [entry for entry in summary if entry["task"] is None])
        figure.legend(bars, [_short(side) for side in sides], loc="outside lower center", ncols=4)
        figure.savefig(picture, format="png", dpi=110)
    return picture.getvalue()


def _short(label: str) -> str:
    printable = "".join(letter if letter.isprintable() else " " for letter in label)
    return printable if len(label) <= LONGEST_LABEL else "..." + printable[-LONGEST_LABEL:]


def _speed(axes: Axes, summary: Sequence[Mapping[str, Any]], sides: Sequence[str]) -> list[Any]:
    tasks = [*list(dict.fromkeys(entry["task"] for entry in summary if entry["task"]))[:MOST_TASKS], None]
    speeds = {(entry["task"], entry["side"]): entry["tokens_per_s"]["value"] or 0 for entry in summary}
    width, bars = 0.8 / len(sides), []
    for index, side in enumerate(sides):
        places = [place - 0.4 + (index + 0.5) * width for place in range(len(tasks))]
        bars.append(axes.bar(places, [speeds[task, side] for task in tasks], width, color=f"C{index}"))
    axes.set_xticks(range(len(tasks)), [_short(task or ALL_TASKS) for task in tasks], rotation=25, ha="right")
    axes.set(title="Decoding speed", ylabel="tokens a second")
    return bars


def _quality(axes: Axes, overall: Sequence[Mapping[str, Any]]) -> None:
    for index, entry in enumerate(overall):
        x, y = entry["speed_up"], entry["mean_logprob"]
        axes.plot([x["low"], x["high"]], [y["value"]] * 2, color=f"C{index}")
        axes.plot([x["value"]] * 2, [y["low"], y["high"]], color=f"C{index}")
        axes.plot([x["value"]], [y["value"]], "o", color=f"C{index}")
    axes.set(title="Quality and speed, 95% intervals", xlabel="speed-up", ylabel="mean log-probability")


def _pass_cost(axes: Axes, passes: Sequence[Mapping[str, float]]) -> None:
    rows = [entry["rows"] for entry in passes]
    axes.plot(rows, [entry["cost"] for entry in passes], "o-", color="black")
    axes.set(title="Cost of a pass", xlabel="rows", ylabel="time over one row's", xticks=rows)
    axes.set_ylim(bottom=0)
