"""The `example` directive: draws a draft from YAML, which tests/test_docs.py checks against the real code.

A word stands for a token. The SVG is inline and uses the page's text colour, so it suits either theme.
A translation gives the English page's name in place of the YAML, and so shows the same example.
"""

import re
from collections.abc import Callable
from html import escape
from pathlib import Path
from typing import Any

import yaml
from chinese_pages import is_chinese
from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective

MARGIN, COLUMN, BOX_WIDTH, BOX_HEIGHT, LINE, LETTER = 104, 96, 76, 28, 20, 9
STYLES = {
    "plain": 'fill="none" stroke="currentColor"',
    "kept": 'fill="#2da44e" fill-opacity=".25" stroke="#2da44e" stroke-width="2"',
    "dropped": 'fill="none" stroke="currentColor" stroke-dasharray="4 4" opacity=".6"',
    "bonus": 'fill="#3b82f6" fill-opacity=".25" stroke="#3b82f6" stroke-width="2"',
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
# By the key that says what an example is of.
CAPTIONS = {
    "drafter": "Each box is a drafted token, and follows the one that it is joined to on its left.",
    "policy": "Green tokens are verified, and any dashed ones are left out of the pass.",
    "verifier": "Green tokens are accepted, any dashed ones are rejected, and the bonus token is blue. "
    "The numbers under a draft token are the target's probabilities at its position.",
    "blocks": "Green tokens are emitted, and dashed ones are dropped.",
}
CHINESE = {
    "prompt": "提示词",
    "answer": "已生成",
    "draft": "草稿",
    "target": "目标模型",
    "emitted": "本步输出",
    CAPTIONS["drafter"]: "每个方框是一个草稿 token，接在左侧与它相连的 token 之后。",
    CAPTIONS["verifier"]: "绿色表示接受，虚线表示拒绝，蓝色是本步的 bonus token。"
    "草稿 token 下方的数字是目标模型在该位置给出的概率。",
}


class Figure:
    """Grows downwards, a labelled band at a time."""

    def __init__(self, translate: Callable[[str], str]) -> None:
        self.translate = translate
        self.parts: list[str] = []
        self.y = 4
        self.width = 0

    def text(self, x: float, y: float, text: object, attributes: str = 'text-anchor="middle"') -> None:
        self.parts.append(f'<text x="{x}" y="{y}" {attributes}>{escape(str(text))}</text>')

    def label(self, label: str, drop: int) -> None:
        self.text(0, self.y + drop, self.translate(label), 'opacity=".75"')

    def sentence(self, label: str, text: str) -> None:
        self.label(label, 14)
        self.text(MARGIN, self.y + 14, text, 'font-family="monospace"')
        self.width = max(self.width, MARGIN + LETTER * len(text))
        self.y += LINE + 6

    def notes(self, label: str, columns: list[list[Any]]) -> None:
        self.label(label, 14)
        for column, lines in enumerate(columns):
            for line, note in enumerate(lines):
                self.text(MARGIN + column * COLUMN + BOX_WIDTH / 2, self.y + 14 + line * LINE, note)
        self.width = max(self.width, MARGIN + len(columns) * COLUMN)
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
            self.width = max(self.width, x + COLUMN)
        self.y += BOX_HEIGHT + 10

    def html(self, caption: str) -> str:
        sizes = f"max-width:{self.width}px;min-width:{self.width * 3 // 4}px"
        return (
            f'<figure class="worked-example"><div><svg viewBox="0 0 {self.width} {self.y}" style="{sizes}" '
            f'font-size="14" fill="currentColor">{" ".join(self.parts)}</svg></div> '
            f"<figcaption>{escape(self.translate(caption))}</figcaption></figure>"
        )


def draw(example: dict[str, Any], translate: Callable[[str], str]) -> str:
    figure, draft = Figure(translate), example["draft"].split()
    for name in ("reference", "prompt", "answer"):
        if name in example:
            figure.sentence(name, example[name])
    chain = list(range(-1, len(draft)))
    kept = example.get("accepted", example.get("verified"))
    styles = ["plain" if kept is None else "kept" if node < kept else "dropped" for node in range(len(draft))]
    figure.tree("draft", draft, example.get("parents", chain[:-1]), styles)
    if "rows" in example:
        columns = [[f"{word} {share:.2f}" for word, share in row.items()] for row in example["rows"]]
        figure.notes(example.get("drafter", "target").replace("_", " "), columns)
    for key, label in NOTES.items():
        if key in example:
            figure.notes(label, [[value] for value in example[key]])
    if "bonus" in example:
        emitted = [*draft[:kept], example["bonus"]]
        figure.tree("emitted", emitted, chain[: len(emitted)], [*styles[:kept], "bonus"])
    return figure.html(next(caption for kind, caption in CAPTIONS.items() if kind in example))


class Example(SphinxDirective):
    has_content = True
    optional_arguments = 1

    def run(self) -> list[nodes.Node]:
        source = "\n".join(self.content)
        if self.arguments:
            _, page = self.env.relfn2path(self.arguments[0])
            self.env.note_dependency(page)
            (source,) = re.findall(r"(?s)```{example}\n(.*?)```", Path(page).read_text(encoding="utf-8"))
        translate = CHINESE.__getitem__ if is_chinese(self.env.docname) else str
        return [nodes.raw("", draw(yaml.safe_load(source), translate), format="html")]


def setup(app: Sphinx) -> None:
    app.add_directive("example", Example)
