"""Sphinx's settings."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "_ext"))

project = html_title = "predictor"
extensions = ["myst_parser", "chinese_pages", "search_words", "worked_example"]
exclude_patterns = ["_build"]
html_theme = "furo"
html_static_path = ["_static"]
html_css_files = ["site.css"]
html_js_files = ["site.js"]
html_show_copyright = False
myst_heading_anchors = 4
smartquotes = False  # they would bend the quotes in JSON, and join the two dashes of a flag
