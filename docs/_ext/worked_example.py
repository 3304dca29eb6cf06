"""The `example` directive: draws a draft from YAML, which tests/test_docs.py checks against the real code.

A word stands for a token. The SVG is inline and uses the page's text colour, so it suits either theme.
"""

from html import escape
from typing import Any

import yaml
from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective

MARGIN, COLUMN, BOX_WIDTH, BOX_HEIGHT, LINE = 104, 108, 88, 28, 20
STYLES = {
    "plain": 'fill="none" stroke="currentColor"',
    "kept": 'fill="#2da44e" fill-opacity=".25" stroke="#2da44e" stroke-width="2"',
    "dropped": 'fill="none" stroke="currentColor" stroke-dasharray="4 4" opacity=".6"',
    "closing": 'fill="#3b82f6" fill-opacity=".25" stroke="#3b82f6" stroke-width="2"',
}
# A key with one value for each column, and its label.
NOTES = {
    "drawn": "plain draw",
    "uniforms": "u",
    "confidences": "confidence",
    "margins": "margin",
    "costs": "pass cost",
    "rates": "tokens/cost",
}


class Figure:
    """Grows downwards, a labelled band at a time."""

    def __init__(self) -> None:
        self.parts: list[str] = []
        self.y = 4

    def text(self, x: float, y: float, text: object, attributes: str = 'text-anchor="middle"') -> None:
        self.parts.append(f'<text x="{x}" y="{y}" {attributes}>{escape(str(text))}</text>')

    def label(self, label: str, drop: int) -> None:
        self.text(0, self.y + drop, label, 'opacity=".75"')

    def sentence(self, label: str, text: str) -> None:
        self.label(label, 14)
        self.text(MARGIN, self.y + 14, text, 'font-family="monospace"')
        self.y += LINE + 6

    def notes(self, label: str, columns: list[list[Any]]) -> None:
        self.label(label, 14)
        for column, lines in enumerate(columns):
            for line, note in enumerate(lines):
                self.text(MARGIN + column * COLUMN + BOX_WIDTH / 2, self.y + 14 + line * LINE, note)
        self.y += LINE * max(map(len, columns)) + 6

    def tree(self, label: str, words: list[str], parents: list[int], styles: list[str]) -> None:
        """A first child sits beside its parent, and each later one opens a lane below."""
        self.label(label, 19)
        places: dict[int, tuple[int, int]] = {-1: (MARGIN - COLUMN, self.y)}
        for node, (word, parent, style) in enumerate(zip(words, parents, styles, strict=True)):
            left, top = places[parent]
            if parent in parents[:node]:
                self.y += BOX_HEIGHT + 8
            x, y = places[node] = left + COLUMN, self.y if parent in parents[:node] else top
            route = f"M{left + BOX_WIDTH} {top + BOX_HEIGHT / 2}h10V{y + BOX_HEIGHT / 2}H{x}"
            self.parts.append(f'<path d="{route}" {STYLES["plain"]}/>')
            size = f'width="{BOX_WIDTH}" height="{BOX_HEIGHT}" rx="6"'
            self.parts.append(f'<rect x="{x}" y="{y}" {size} {STYLES[style]}/>')
            self.text(x + BOX_WIDTH / 2, y + 19, word)
        self.y += BOX_HEIGHT + 10

    def svg(self) -> str:
        width = MARGIN + 5 * COLUMN
        return (
            f'<svg viewBox="0 0 {width} {self.y}" style="max-width:{width}px;margin:1em 0" '
            f'font-size="14" fill="currentColor"><title>Worked example</title>{"".join(self.parts)}</svg>'
        )


def draw(example: dict[str, Any]) -> str:
    figure, draft = Figure(), example["draft"].split()
    for name in ("reference", "prompt", "answer"):
        if name in example:
            figure.sentence(name, example[name])
    chain = list(range(-1, len(draft)))
    kept = example.get("accepted", example.get("verified"))
    styles = ["plain" if kept is None else "kept" if node < kept else "dropped" for node in range(len(draft))]
    figure.tree("draft", draft, example.get("parents", chain[:-1]), styles)
    if "rows" in example:
        columns = [[f"{word} {share:.2f}" for word, share in row.items()] for row in example["rows"]]
        figure.notes("target" if "verifier" in example else "draft model", columns)
    for key, label in NOTES.items():
        if key in example:
            figure.notes(label, [[value] for value in example[key]])
    if "closing" in example:
        emitted = [*draft[:kept], example["closing"]]
        figure.tree("emitted", emitted, chain[: len(emitted)], [*styles[:kept], "closing"])
    return figure.svg()


class Example(SphinxDirective):
    has_content = True

    def run(self) -> list[nodes.Node]:
        return [nodes.raw("", draw(yaml.safe_load("\n".join(self.content))), format="html")]


def setup(app: Sphinx) -> None:
    app.add_directive("example", Example)
