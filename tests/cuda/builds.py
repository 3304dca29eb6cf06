"""What the tests of the CUDA builds share."""

import os
import runpy
import subprocess
import sys

import pytest

from benchmarks.cuda.libraries import ROOT


def require(is_there, reason):
    if not is_there:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def setup_script():
    return runpy.run_path(str(ROOT / "setup.py"))


def prove(folder, *flags, **environment):
    """Runs the GPU proof in `folder`, where Paddle can't be imported."""
    (folder / "paddle.py").write_text("raise ImportError('the proof must not need Paddle')")
    uncovered = {name: value for name, value in os.environ.items() if not name.startswith("COV")}
    return subprocess.run(
        [sys.executable, ROOT / "benchmarks/cuda/prove.py", *flags],
        cwd=folder,
        env=uncovered | {"PYTHONPATH": str(folder), **environment},
        capture_output=True,
        text=True,
        check=False,
    )
