"""Draws a trace as one self-contained HTML page."""

import base64
import hashlib
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from itertools import chain

from predictor.engine.trace_words import Record, percent, strategy_in_words, target_in_words
from predictor.evaluation.trace_assets import SCRIPT, STYLE
from predictor.evaluation.trace_file import Steps

LEAST_PLOT_STEPS = 12  # a plot of fewer steps keeps its bars this narrow
# Control characters, and those that would reorder the text around them.
_UNSEEN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_BLANKS = str.maketrans({" ": "·", "\n": "↵", "\t": "→"})


def render_page(title: str, answers: Sequence[Steps]) -> Iterator[str]:
    """The page, in pieces of at most one step each."""
    runs: dict[str, list[Steps]] = {}
    for steps in answers:
        runs.setdefault(steps[0]["run"], []).append(steps)
    digest = base64.b64encode(hashlib.sha256(SCRIPT.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    totals = _totals(chain.from_iterable(answers))
    yield (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{_text(title)}</title><style>{STYLE}</style><h1>{_text(title)}</h1>"
        f"<p>{_count(len(answers), 'request')} in {_count(len(runs), 'run')}: {totals}.</p>"
        '<p class="note"><mark>Green text</mark> was drafted and accepted. The model wrote the rest, one '
        "token a step. Click the text or a bar to see its step; the arrow keys go on from there. "
        "A draft token's p and rank are the target's, before any sampling setting.</p>"
    )
    for number, own in enumerate(runs.values(), 1):
        name = f"Run {number}, request" if len(runs) > 1 else "Request"
        strategies = dict.fromkeys(map(_strategy, own))
        is_mixed = len(strategies) > 1
        if heading := f"{len(strategies)} strategies" if is_mixed else _strategy(own[0]):
            yield f"<h2>{f'Run {number}: ' * (len(runs) > 1)}{heading}</h2>"
        elif len(runs) > 1:
            yield f"<h2>Run {number}</h2>"
        for steps in own:
            strategy = f": {_strategy(steps)}" if is_mixed and _strategy(steps) else ""
            yield from _answer(f"{name} {steps[0]['request']}{strategy}", steps, is_open=steps is answers[0])
    yield f"<script>{SCRIPT}</script></html>\n"


def _text(text: str) -> str:
    return escape(_UNSEEN.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n")))


def _strategy(steps: Steps) -> str:
    strategy = steps[0].get("strategy")
    return _text(strategy_in_words(strategy)) if strategy else ""


def _prompt(first: Record) -> str:
    if first.get("prompt") is None:
        return ""
    size = f", {_count(first['prompt_tokens'], 'token')}" if first.get("prompt_tokens") else ""
    return f'<p><small>Prompt{size}</small></p><div class="prompt">{_text(first["prompt"])}</div>'


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _totals(steps: Iterable[Record]) -> str:
    count = accepted = bonus = drafted = 0
    for step in steps:
        count += 1
        accepted += len(step["path"])
        bonus += step["closing_token"] is not None
        drafted += len(step["parents"])
    tokens = accepted + bonus
    return (
        f"{_count(tokens, 'token')} in {_count(count, 'step')} ({tokens / count:.2f} a step), "
        f"{accepted:,} of {drafted:,} drafted tokens accepted"
    )


def _answer(name: str, steps: Steps, is_open: bool) -> Iterator[str]:
    reason = steps[-1]["finish_reason"]
    yield (
        f"<details{' open' * is_open}><summary><b>{name}</b> "
        f'<span class="note">{_totals(steps)}; {f"ended by {_text(reason)}" if reason else "unfinished"}'
        f'</span></summary>{_prompt(steps[0])}<div class="panes"><div class="text">'
    )
    for index, step in enumerate(steps):
        yield (
            f'<span data-step="{index}"><mark>{_text(step["accepted_text"])}</mark>'
            f"{_text(step['closing_text'])}</span>"
        )
    yield "</div><div>"
    yield from _plots(steps)
    first_draft = next((index for index, step in enumerate(steps) if step["parents"]), 0)
    yield (
        '</div></div><nav><button data-move="-1">Back</button><button data-move="1">Next</button>'
        f'<input type="range" aria-label="Step" min="0" max="{len(steps) - 1}" value="{first_draft}"></nav>'
    )
    yield from map(_step, steps)
    yield "</details>\n"


def _plots(steps: Steps) -> Iterator[str]:
    drafted, accepted, times, longest = array("i"), array("i"), array("d"), -1.0
    for step in steps:
        drafted.append(len(step["parents"]))
        accepted.append(len(step["path"]))
        times.append(step["step_s"] * 1000)
        if step["step"]:  # the first step reads the prompt, and would flatten all the others
            longest = max(longest, times[-1])
    longest = times[0] if longest < 0 else longest
    yield f"<small>Draft tokens: accepted (green) of verified (grey), 0 to {max(drafted)}</small>"
    yield from _bars({"all": drafted, "kept": accepted}, max(drafted), "Draft tokens by step")
    yield f"<small>Time of the step, 0 to {longest:.1f} ms; "
    yield "step 0 reads the prompt, and is cut to fit</small>"
    yield from _bars({"time": times}, longest, "Time by step")
    yield (
        f'<small class="axis"><span>step {steps[0]["step"]}</span>'
        f"<span>{steps[-1]['step'] if len(steps) >= LEAST_PLOT_STEPS else ''}</span></small>"
    )


def _bars(series: dict[str, Sequence[float]], top: float, label: str) -> Iterator[str]:
    width = max(LEAST_PLOT_STEPS, *map(len, series.values()))
    yield f'<svg role="img" aria-label="{label}" viewBox="0 0 {width} 100" preserveAspectRatio="none">'
    for index, values in enumerate(zip(*series.values(), strict=True)):
        bars = f'<rect class="band" x="{index}" width="1" height="100"/>'
        for kind, value in zip(series, values, strict=True):
            if value and top:
                height = min(value / top, 1) * 95
                bars += f'<rect class="{kind}" x="{index}.1" y="{100 - height:.1f}" width=".8" '
                bars += f'height="{height:.1f}"/>'
        yield f'<g data-step="{index}">{bars}</g>'
    yield "</svg>"


def _step(step: Record) -> str:
    nodes = len(step["parents"])
    verdict = f"accepted {len(step['path'])} of {nodes}" if nodes else "no draft"
    return (
        f'<div class="step" hidden><p><b>Step {step["step"]}</b> at position {step["position"]}: {verdict}. '
        f'<span class="note">{step["step_s"] * 1000:.1f} ms, of which drafting took '
        f'{step["drafting_s"] * 1000:.2f}.</span></p><div class="tree">{_tree(step)}</div></div>'
    )


def _tree(step: Record) -> str:
    """A grid with a column for each depth and a row for each leaf. The emitted path is the top row."""
    parents, path = list(step["parents"]), set(step["path"])
    cards = {-1: ("", f"<small>text so far</small><small>{_count(step['position'], 'token')}</small>")}
    cards |= {node: (" kept" * (node in path), _card(step, node)) for node in range(len(parents))}
    if step["closing_token"] is not None:
        path.add(len(parents))
        cards[len(parents)] = " own", f"{_token(step['closing_text'])}<small>bonus token</small>"
        parents.append(step["path"][-1] if step["path"] else -1)
    children: dict[int, list[int]] = {node: [] for node in cards}
    for node in sorted(range(len(parents)), key=lambda node: node not in path):
        children[parents[node]].append(node)

    cells, row, rows = [], 1, {}
    waiting = [(-1, 1)]
    while waiting:
        node, column = waiting.pop()
        rows[node] = row
        if node >= 0 and (top := rows[parents[node]]) < row:
            cells.append(f'<i class="fork" style="grid-area:{top}/{column}/{row}"></i>')
        kind, content = cards[node]
        cells.append(f'<div class="node{kind}" style="grid-area:{row}/{column}">{content}</div>')
        waiting += [(child, column + 1) for child in reversed(children[node])]
        row += not children[node]
    return "".join(cells)


def _card(step: Record, node: int) -> str:
    source, confidence, margin = (
        step[key] and step[key][node] for key in ("sources", "confidences", "margins")
    )
    figures = [] if confidence is None else [f"{confidence:.0%}"]
    figures += [] if margin is None else [f"margin {margin:.1f}"]
    plain, reason = (step[key][node] if step.get(key) else None for key in ("plain_probs", "reasons"))
    lines = [
        ("", source or ""),
        ("", ", ".join(figures)),
        (' class="target"', target_in_words(step, node)),
        ("", "" if plain is None else f"plain decoding {percent(plain)}"),
        (' class="reason"', reason or ""),
    ]
    notes = "".join(f"<small{kind}>{_text(line)}</small>" for kind, line in lines if line)
    return _token(step["draft_text"][node]) + notes


def _token(text: str) -> str:
    return f"<code>{_text(text.translate(_BLANKS)) or '∅'}</code>"
