"""Sphinx's settings."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "_ext"))

project = html_title = "predictor"
extensions = ["myst_parser", "sphinx.ext.autodoc", "flag_reference", "worked_example"]
exclude_patterns = ["_build"]
html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 3
default_role = "code"
autodoc_member_order = "bysource"
autodoc_default_options = {"members": True}
python_use_unqualified_type_names = True


def drop_generated_docstring(app, what, name, obj, options, lines):
    """A dataclass without a docstring is given its signature as one."""
    if what == "class" and lines and lines[0].startswith(f"{obj.__name__}("):
        lines.clear()


def setup(app):
    app.connect("autodoc-process-docstring", drop_generated_docstring)
