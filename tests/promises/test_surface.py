"""A line of surface.txt may be added, or replaced by one that allows more. None may go."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

import predictor
from predictor.cli.main import main
from tests.promises.surface import surface

PINNED = set(Path(__file__).with_name("surface.txt").read_text(encoding="utf-8").splitlines())

NEW_FILES = {
    "verifiers/never.py": """
from predictor.verifiers.base import Verdict, Verifier, VerifierEntry
class Never(Verifier):
    def verify(self, draft, rows, request):
        return Verdict((), rows[0].drawn)
ENTRY = VerifierEntry(lambda _: Never())
""",
    "drafters/stutter.py": """
from predictor.drafters._entry import DrafterEntry
from predictor.drafters.base import Drafter
class Stutter(Drafter):
    def propose(self, request, limit):
        return request.tokens[-1:] * limit
ENTRY = DrafterEntry(lambda _: Stutter(), policy="single", verifier=lambda _: "never")
""",
    "policies/single.py": """
from predictor.policies.base import DraftPolicy, PolicyEntry
class Single(DraftPolicy):
    def size(self, draft):
        return 1
ENTRY = PolicyEntry(lambda _: Single())
""",
}


def test_every_promise_is_kept():
    assert sorted(PINNED - set(surface())) == []


def test_nothing_is_public_by_accident():
    assert sorted(set(surface()) - PINNED) == []


def test_the_version_is_the_installed_one(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"predictor {importlib.metadata.version('predictor')}\n"


def test_a_built_in_strategy_is_one_new_file(tiny_model, tmp_path):
    package = shutil.copytree(Path(predictor.__file__).parent, tmp_path / "predictor")
    for name, code in NEW_FILES.items():
        (package / name).write_text(code, encoding="utf-8")
    flags = f"--model_name_or_path {tiny_model} --speculate_method stutter --max_length 8 --ignore_eos"
    uncovered = {name: value for name, value in os.environ.items() if not name.startswith("COV")}
    run = subprocess.run(
        [sys.executable, "-m", "predictor", "--prompt", "abc", *flags.split()],
        cwd=tmp_path,
        env=uncovered,
        capture_output=True,
        text=True,
        check=True,
    )
    assert "stutter, sized by single, verified by never" in run.stderr
    assert "0% of 6 draft tokens accepted" in run.stderr
