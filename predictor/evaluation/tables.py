"""A benchmark's result as Markdown tables, aligned so that they also read in a terminal."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

ALL_TASKS = "all tasks"
MOST_LISTED_LOOPS = 10

SPEED_COLUMNS = {
    "Tokens/s": ("tokens_per_s", ".1f"),
    "First token, s": ("first_token_s", ".3f"),
    "Tokens/step": ("tokens_per_step", ".2f"),
    "Acceptance": ("acceptance", ".0%"),
    "Speed-up": ("speed_up", ".2f"),
}
QUALITY_COLUMNS = {
    "Speed-up": ("speed_up", ".2f"),
    "Log-probability": ("mean_logprob", ".3f"),
    "Undrawable": ("undrawable_share", ".1%"),
    "Length": ("length", ".0f"),
    "ROUGE-L": ("rouge_l", ".3f"),
}


def _literal(text: str) -> str:
    return re.sub(r"([\\|<`*]|\](?=\())", r"\\\1", " ".join(text.split()))


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    cells = [[_literal(cell) for cell in row] for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "".join("| " + " | ".join(map(str.ljust, row, widths)) + " |\n" for row in cells)


def _cell(figure: Mapping[str, float | None], form: str, interval: bool = False) -> str:
    if figure["value"] is None:
        return "-"
    bounds = f" [{figure['low']:{form}}, {figure['high']:{form}}]" if figure["low"] is not None else ""
    return f"{figure['value']:{form}}{bounds if interval else ''}"


def _speed_table(summary: Sequence[Mapping[str, Any]]) -> str:
    rows = [
        [
            entry["task"] or ALL_TASKS,
            entry["side"],
            *(_cell(entry[key], form) for key, form in SPEED_COLUMNS.values()),
            f"{entry['equal_to_plain']}/{entry['prompts']}",
            str(entry["loops"]),
        ]
        for entry in summary
    ]
    return markdown_table(["Task", "Side", *SPEED_COLUMNS, "Same as plain", "Loops"], rows)


def _quality_table(summary: Sequence[Mapping[str, Any]]) -> str:
    rows = [
        [entry["side"], *(_cell(entry[key], form, interval=True) for key, form in QUALITY_COLUMNS.values())]
        for entry in summary
        if entry["task"] is None
    ]
    return "All tasks, with 95% intervals:\n\n" + markdown_table(["Side", *QUALITY_COLUMNS], rows)


def _machine_table(machine: Mapping[str, Any]) -> str:
    rows = [[str(p["rows"]), f"{p['seconds'] * 1000:.2f}", f"{p['cost']:.2f}"] for p in machine["passes"]]
    return markdown_table(["Rows", "Pass, ms", "Cost"], rows) + (
        f"\nA pass of one row reads {machine['bytes_per_pass'] / 1e6:.1f} MB of weights, at "
        f"{machine['bandwidth_share']:.0%} of the {machine['read_bytes_per_s'] / 1e9:.1f} GB/s measured.\n"
    )


def render(result: Mapping[str, Any]) -> str:
    parts = [_speed_table(result["summary"])]
    if lines := sorted({answer["line"] for answer in result["answers"] if answer["is_loop"]}):
        listed = ", ".join(map(str, lines[:MOST_LISTED_LOOPS])) + ", ..." * (len(lines) > MOST_LISTED_LOOPS)
        parts.append(f"Loops inflate acceptance and speed-up. Lines whose answers loop: {listed}\n")
    if "mean_logprob" in result["summary"][0]:
        parts.append(_quality_table(result["summary"]))
    if result["machine"]:
        parts.append(_machine_table(result["machine"]))
    return "\n".join(parts)
