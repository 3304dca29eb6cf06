"""The real build, as far as it goes without a GPU."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.cuda.builds import KERNELS, PROOF, ROOT, SOURCE, require, run, setup_script

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def _nvcc():
    require(shutil.which("nvcc"), "nvcc is not on PATH")


def test_setup_builds_for_both_architectures_without_warnings_or_spills(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    monkeypatch.delenv("PREDICTOR_CUDA_ARCHS", raising=False)
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-Xptxas=-v")
    setup_script()["LIBRARIES"]["predictor.ops.cuda_ops"].build(tmp_path, tmp_path / "cuda_ops.so")
    log = capsys.readouterr().err
    assert "warning" not in log
    kernels = {
        name for path in KERNELS for name in re.findall(r"__global__[^{]*?(\w+Kernel)", path.read_text())
    }
    assert len(kernels) > 10
    for name in kernels:
        for architecture in ("sm_80", "sm_90"):
            assert re.search(f"Compiling entry function '\\w*{name}\\w*' for '{architecture}'", log)
    spills = re.findall(r"Function properties for (\w+)\s+\d+ bytes stack frame, (\d+) bytes spill", log)
    assert len(spills) > 2 * len(kernels)
    assert [name for name, size in spills if int(size)] == []
    assert "predictor_cuda_free_memory" in run(["nm", "-D", tmp_path / "cuda_ops.so"])

    # The GPU proof links against the same kernels, and says in one line that it has no GPU.
    flags = [*(SOURCE / "cuda/nvcc_flags.txt").read_text().split(), f"-I{SOURCE}", "-arch=sm_80", "-shared"]
    run(
        [
            "nvcc",
            *flags,
            PROOF / "probe.cu",
            *tmp_path.glob("custom_ops_cuda_*.o"),
            "-o",
            tmp_path / "probe.so",
        ]
    )
    command = [sys.executable, PROOF / "prove.py", "--library", tmp_path / "probe.so"]
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, env=hidden, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert re.fullmatch(r"error: no GPU can be used \(.*\); check nvidia-smi\n", result.stderr)
