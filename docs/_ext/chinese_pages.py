"""Marks the pages under zh/ as Chinese, and lets the search find Chinese words."""

import re

from sphinx.application import Sphinx
from sphinx.search.en import SearchEnglish

HAN = r"[\u4e00-\u9fff]"


def is_chinese(page: str) -> bool:
    return page.startswith("zh/")


class EnglishAndChinese(SearchEnglish):
    """Chinese has no spaces, so the index holds every character and pair, and a query is cut into pairs."""

    js_splitter_code = rf"""
function splitQuery(query) {{
  // Beside a longer word Sphinx takes a pair for optional, so a query with Chinese in it goes by that alone.
  return query.match(/{HAN}{{1,2}}/gu) || query.match(/[\p{{Letter}}\p{{Number}}_]+/gu) || [];
}}
"""

    def split(self, input: str) -> list[str]:
        return super().split(re.sub(HAN, r" \g<0> ", input)) + re.findall(f"(?=({HAN}{{2}}))", input)


def mark_language(app, page, template, context, doctree):
    if is_chinese(page):
        context["language"] = "zh-CN"


def setup(app: Sphinx) -> None:
    app.add_search_language(EnglishAndChinese)
    app.connect("html-page-context", mark_language)
