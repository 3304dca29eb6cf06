"""The examples in each release's manual still run. Those that need a server run in tests/server."""

import re
from pathlib import Path

import pytest

from tests import test_docs
from tests.test_docs import stand_in  # noqa: F401

MANUALS = sorted(Path(__file__).with_name("manuals").iterdir())
PAGES = {
    f"{manual.stem}-{name}": text
    for manual in MANUALS
    for name, text in re.findall(r"(?ms)^## (\S+)$(.*?)(?=^## |\Z)", manual.read_text(encoding="utf-8"))
    if name != "server"
}


@pytest.mark.slow
@pytest.mark.no_cover
@pytest.mark.parametrize("name", PAGES)
def test_a_released_page_runs(name, stand_in, tmp_path, monkeypatch):  # noqa: F811
    page = tmp_path / "page.md"
    page.write_text(PAGES[name], encoding="utf-8")
    assert test_docs.blocks(page, "python", "bash")
    test_docs.test_a_page_runs(page, stand_in, tmp_path, monkeypatch)
