"""Leads a search for a flag to its row, and for another engine's word to the page in the glossary."""

import re
from pathlib import Path

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx

from predictor.options.foreign_names import OUR_NAMES

WORDS_AND_PAGE = re.compile(r"^\| (.+) \| \[.+\]\((\S+)\.md\) \|$", re.MULTILINE)


def index(words: list[str], anchor: str) -> addnodes.index:
    return addnodes.index(entries=[("single", word, anchor, "main", None) for word in words])


def index_foreign_words(app: Sphinx, doctree: nodes.document) -> None:
    glossary = Path(app.srcdir, "glossary.md")
    _, table = glossary.read_text(encoding="utf-8").split("## Other engines' words")
    app.env.note_dependency(str(glossary))
    for words, page in WORDS_AND_PAGE.findall(table):
        if page == app.env.docname:
            doctree += index(words.split(", "), doctree.next_node(nodes.section)["ids"][0])


def index_flags(app: Sphinx, doctree: nodes.document) -> None:
    """The anchors are those of Sphinx's `option` directive. A flag is found at its first row."""
    seen = set()
    for row in list(doctree.findall(nodes.row)) if app.env.docname == "flags" else ():
        if not (flag := re.fullmatch(r"--(\w+)", row[0].astext())):
            continue
        row["classes"].append("flag")
        if flag[1] not in seen:
            seen.add(flag[1])
            row["ids"].append(anchor := f"cmdoption-{flag[1]}")
            doctree += index(
                [flag[0], *(name for name, ours in OUR_NAMES.items() if ours == flag[1])], anchor
            )


def setup(app: Sphinx) -> None:
    app.connect("doctree-read", index_foreign_words)
    app.connect("doctree-read", index_flags)
