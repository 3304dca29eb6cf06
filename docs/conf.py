"""Sphinx's settings."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "_ext"))

project = html_title = "predictor"
extensions = ["myst_parser", "api_reference", "chinese_pages", "flag_reference", "worked_example"]
exclude_patterns = ["_build"]
html_theme = "furo"
html_static_path = ["_static"]
html_css_files = ["site.css"]
html_js_files = ["site.js"]
html_show_copyright = False
myst_heading_anchors = 3
smartquotes = False  # they would bend the quotes in JSON, and join the two dashes of a flag
default_role = "code"
autodoc_member_order = "bysource"
autodoc_default_options = {"members": True, "undoc-members": True}
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"
# A signature may name only our public classes, and public types of Python and numpy.
nitpicky = True
nitpick_ignore_regex = [("py:class", r"(collections\.abc|typing|numpy|numpy\.typing)\.[A-Za-z]\w*")]
