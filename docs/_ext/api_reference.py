"""Keeps the API reference to public types, and fails the build where a member is not explained."""

import re

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.util import logging

import predictor

# numpy's aliases arrive expanded, into its private names.
RESPELT = {
    r"~?numpy\.ndarray\[.*?dtype\[.*?\]\]": "~numpy.ndarray",
    r"weights: .*(?=, stream)": "weights: ~numpy.typing.ArrayLike",
    "<factory>": "...",  # a dataclass's default, which Sphinx can't parse
}
# Our private types, as all that is promised of them.
PROMISED = {"Rows": "Sequence[Row]", "Distribution": "object"}


def require_docstrings(app, domain, kind, content):
    """A dataclass without a docstring is given its signature as one."""
    name = content.parent[0].get("fullname")
    is_explained = any(isinstance(child, nodes.paragraph) for child in content.children)
    if domain == "py" and (not is_explained or content.astext().startswith(f"{name}(")):
        logging.getLogger(__name__).warning("%s is public, so it needs a docstring", name)


def respell_signature(app, what, name, obj, options, signature, result):
    for expanded, alias in RESPELT.items():
        signature, result = (text and re.sub(expanded, alias, text) for text in (signature, result))
    return signature, result


def replace_private_types(app, doctree):
    for link in list(doctree.findall(addnodes.pending_xref)):
        module, _, name = link["reftarget"].rpartition(".")
        if link["refdomain"] == "py" and name in PROMISED:
            link.parent.replace(link, nodes.Text(PROMISED[name]))
        elif module.startswith("predictor.") and name in predictor.__all__:
            link["reftarget"] = name  # or its tooltip would give the private module


def setup(app: Sphinx) -> None:
    app.setup_extension("sphinx.ext.autodoc")
    app.connect("object-description-transform", require_docstrings)
    app.connect("autodoc-process-signature", respell_signature)
    app.connect("doctree-read", replace_private_types)
