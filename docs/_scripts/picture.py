"""Draws the README's picture from a real run: python docs/_scripts/picture.py"""

import json
import tempfile
from html import escape
from pathlib import Path
from typing import Any

from predictor import PredictorArgument, create_predictor

PICTURE = Path(__file__).parents[1] / "_static/speculation.svg"
PROMPT = (
    "Fix the spelling, and reply with the sentence alone:\n"
    "The old lighthouse keeper climbed the stairs every nite\n"
    "to light the lamp and guide the fishing boats safley home."
)
# `fixed`, since the default policy goes by the clock and would draw another picture each time.
SETTINGS = {"temperature": 0, "speculate_draft_policy": "fixed", "speculate_max_draft_token_num": 12}
MARGIN, LETTER, LINE, ROW, PAD = 76, 8.4, 20, 32, 4
STYLE = """
text { font: 14px sans-serif; fill: #1f2328 }
.code { font-family: monospace; white-space: pre }
.card { fill: #fff; stroke: #d1d9e0 }
.label, .wrong text { fill: #59636e }
.right rect { fill: #d2f4da; stroke: #1a7f37 }
.own rect { fill: #dbeafe; stroke: #0969da; stroke-width: 2 }
.wrong rect { fill: none; stroke: #818b98; stroke-dasharray: 4 3 }
.wrong .code { text-decoration: line-through }
"""
LEGEND = {"right": "guessed right", "wrong": "guessed wrong", "own": "the model's own token"}


def traced_steps(prompt: str, **options: Any) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "steps.jsonl")
        predictor = create_predictor(PredictorArgument(trace=str(trace), **SETTINGS | options))
        answers = predictor.predict([prompt])
        steps = [json.loads(line) for line in trace.read_text(encoding="utf-8").splitlines()]
        assert answers == predictor.predict([prompt], speculate_max_draft_token_num=0), "as the picture says"
        return steps


def tokens(step: dict[str, Any]) -> list[tuple[str, str]]:
    """Each one's kind and text: the accepted path, the best guess after it, and the bonus token."""
    found = [("right", step["draft_text"][node]) for node in step["path"]]
    if step["closing_token"] is not None:
        if (last := [-1, *step["path"]][-1]) in step["parents"]:
            found.append(("wrong", step["draft_text"][step["parents"].index(last)]))
        found.append(("own", step["closing_text"]))
    if step["finish_reason"] == "stop":
        found[-1] = found[-1][0], "(end)"
    return found


def text(x: float, y: float, words: str, style: str) -> str:
    """Code has a stated length, since the reader's font is not known."""
    length = f' textLength="{len(words) * LETTER:.1f}"' if style == "code" else ""
    return f'<text x="{x:.1f}" y="{y}" class="{style}"{length}>{escape(words)}</text>'


def box(x: float, y: float, width: float, kind: str, inside: str) -> str:
    place = f'x="{x:.1f}" y="{y - 17}" width="{width:.1f}" height="24"'
    return f'<g class="{kind}"><rect {place} rx="4"/>{inside}</g>'


def drawn(prompt: str, steps: list[dict[str, Any]]) -> str:
    lines = prompt.splitlines()
    parts = [text(14, 28, "Prompt", "label")]
    parts += [text(MARGIN, 28 + row * LINE, line, "code") for row, line in enumerate(lines)]
    right, y = MARGIN + LETTER * max(map(len, lines)), 16 + len(lines) * LINE
    for number, step in enumerate(steps, 1):
        x, y = MARGIN, y + ROW
        parts.append(text(14, y, f"Pass {number}", "label"))
        for kind, token in tokens(step):
            word = token.strip(" ").replace("\n", "\\n") or "␣"
            width = len(word) * LETTER + 2 * PAD
            parts.append(box(x, y, width, kind, text(x + PAD, y, word, "code")))
            x += width + PAD
        right = max(right, x)
    x, y = MARGIN, y + ROW + 8
    for kind, meaning in LEGEND.items():
        parts.append(box(x, y, 24, kind, text(x + 30, y, meaning, "label")))
        x += 150
    count = sum(step["accepted"] + (step["closing_token"] is not None) for step in steps)
    gain = f"{count} tokens in {len(steps)} passes, where plain decoding takes {count}. The text is the same."
    parts.append(text(MARGIN, y + ROW, gain, "gain"))
    width, height = round(max(right, 600) + 12), y + ROW + 18
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}">',
            f"<title>{gain}</title><style>{STYLE}</style>",
            f'<rect x=".5" y=".5" width="{width - 1}" height="{height - 1}" rx="8" class="card"/>',
            *parts,
            "</svg>\n",
        ]
    )


if __name__ == "__main__":
    PICTURE.write_text(drawn(PROMPT, traced_steps(PROMPT)), encoding="utf-8")
