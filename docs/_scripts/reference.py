"""Rewrites the manual's generated parts: python docs/_scripts/reference.py

A part lies between `<!-- generated: WRITER ARGUMENT ... -->` and `<!-- end -->`. The result is
committed, so that the pages are whole without Sphinx.
"""

import re
from pathlib import Path

from api_entries import api
from flag_tables import flags, foreign_names

ROOT = Path(__file__).parents[2]
PART = re.compile(r"^(<!-- generated: (.+?) -->\n).*?^(?=<!-- end -->$)", re.MULTILINE | re.DOTALL)


def config(name: str) -> str:
    return f"```yaml\n{(ROOT / 'configs' / name).read_text(encoding='utf-8')}```\n"


WRITERS = {"api": api, "config": config, "flags": flags, "foreign-names": foreign_names}


def regenerated(text: str) -> str:
    def written(part: re.Match[str]) -> str:
        writer, *arguments = part[2].split()
        return f"{part[1]}\n{WRITERS[writer](*arguments)}\n"

    return PART.sub(written, text)


if __name__ == "__main__":
    for page in sorted((ROOT / "docs").rglob("*.md")):
        if (new := regenerated(old := page.read_text(encoding="utf-8"))) != old:
            page.write_text(new, encoding="utf-8")
            print(f"rewrote {page.relative_to(ROOT)}")
