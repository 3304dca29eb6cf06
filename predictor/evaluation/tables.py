"""A benchmark's result as Markdown tables, aligned so that they also read in a terminal."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

ALL_TASKS = "all tasks"
MOST_LISTED_LOOPS = 10
MOST_LISTED_COUNTS = 8
MOST_LISTED_SIDES = 3

SPEED_COLUMNS = {
    "Tokens/s": ("tokens_per_s", ".1f"),
    "First token, s": ("first_token_s", ".3f"),
    "Tokens/step": ("tokens_per_step", ".2f"),
    "Acceptance": ("acceptance", ".0%"),
    "Speed-up": ("speed_up", ".2f"),
    "With prefill": ("end_to_end_speed_up", ".2f"),
}
TRADE_COLUMNS = {
    "Speed-up": ("speed_up", ".2f"),
    "Accuracy": ("accuracy", ".1%"),
    "Against plain": ("accuracy_difference", "+.1%"),
    "Total variation": ("total_variation", ".3f"),
    "KL": ("kl", ".3f"),
}
QUALITY_COLUMNS = {
    "Log-probability": ("mean_logprob", ".3f"),
    "Undrawable": ("undrawable_share", ".1%"),
    "Repetition": ("repetition", ".1%"),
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
            str(entry["cut_by_limit"]),
        ]
        for entry in summary
    ]
    return markdown_table(["Task", "Side", *SPEED_COLUMNS, "Same as plain", "Loops", "Cut"], rows)


def _interval_table(overall: Sequence[Mapping[str, Any]], columns: Mapping[str, tuple[str, str]]) -> str:
    shown = {title: column for title, column in columns.items() if column[0] in overall[0]}
    rows = [
        [entry["side"], *(_cell(entry[key], form, interval=True) for key, form in shown.values())]
        for entry in overall
    ]
    return markdown_table(["Side", *shown], rows)


def _counts_table(overall: Sequence[Mapping[str, Any]]) -> str:
    rows = []
    for entry in overall:
        if counts := [f"{reason}: {count}" for reason, count in entry["counts"].items()]:
            listed = ", ".join(counts[:MOST_LISTED_COUNTS]) + ", ..." * (len(counts) > MOST_LISTED_COUNTS)
            rows.append([entry["side"], listed])
    return markdown_table(["Side", "Draft tokens, by the rule's reason"], rows) if rows else ""


def _advice(result: Mapping[str, Any]) -> str:
    advice = result["recommendation"]
    side, margin, undecided = advice["side"], f"{advice['margin'] * 100:g} points", advice["undecided"]
    why = {
        "lossless": "it is lossless",
        "same": f"its accuracy is at most {margin} lower",
        "better": "its accuracy is higher",
    }[advice["verdicts"][side]]
    text = (
        f"Fastest with the quality of plain decoding: {_literal(side)}, "
        f"at {advice['speed_up']:.2f} times its speed; {why}.\n"
    )
    if not undecided:
        return text
    names = "; ".join(map(_literal, undecided[:MOST_LISTED_SIDES]))
    names += f" and {len(undecided) - MOST_LISTED_SIDES} more" * (len(undecided) > MOST_LISTED_SIDES)
    if result["metric"] is None:
        return text + f"Faster, but may change the answers: {names}. Give --metric to judge that.\n"
    return text + (
        f"The sample is too small to tell for what is faster: {names}. With {advice['scored_prompts']} "
        f"scored, a loss of over {margin} can't be ruled out; add prompts.\n"
    )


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
    overall = [entry for entry in result["summary"] if entry["task"] is None]
    has_quality = "mean_logprob" in overall[0]
    if has_quality:
        parts.append("All tasks, with 95% intervals:\n")
        parts += [_interval_table(overall, columns) for columns in (TRADE_COLUMNS, QUALITY_COLUMNS)]
        parts.append(_counts_table(overall))
    if result["machine"]:
        parts.append(_machine_table(result["machine"]))
    if has_quality:
        parts.append(_advice(result))
    return "\n".join(filter(None, parts))
