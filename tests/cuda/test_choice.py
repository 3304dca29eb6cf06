"""When the CUDA library is built and loaded, and what a user is told when it can't be."""

import json
from types import SimpleNamespace

import pytest

from custom_ops import compiling
from predictor.errors import PredictorError
from predictor.ops import loading
from predictor.ops.framework import paddle
from tests.cuda.builds import setup_script

pytestmark = pytest.mark.cuda


@pytest.fixture
def pretend(monkeypatch, tmp_path):
    def apply(has_cuda=True, count=1, major=9, **record):
        card = SimpleNamespace(name="Card", major=major, minor=5)
        (tmp_path / "build_info.json").write_text(json.dumps({"paddle": paddle.__version__, **record}))
        monkeypatch.delenv("PREDICTOR_KERNELS", raising=False)
        monkeypatch.setattr(loading, "CUDA_LIBRARY", tmp_path / "cuda_ops.so")
        monkeypatch.setattr(paddle, "is_compiled_with_cuda", lambda: has_cuda)
        monkeypatch.setattr(paddle.device.cuda, "device_count", lambda: count)
        monkeypatch.setattr(paddle.device.cuda, "get_device_properties", lambda index: card)

    return apply


@pytest.mark.parametrize(
    ("machine", "message"),
    [
        ({"has_cuda": False}, "needs paddlepaddle-gpu"),
        ({"count": 0}, "finds no GPU"),
        ({"major": 7}, "Card has 7.5"),
        ({}, "cuda_ops.so was not built.*PREDICTOR_CUDA=1 .*pip install .*--no-build-isolation"),
        ({"cuda_error": "no nvcc"}, "no nvcc.*pip install"),
    ],
)
def test_device_gpu_says_why_not_in_one_line(pretend, machine, message):
    pretend(**machine)
    with pytest.raises(PredictorError, match=message) as caught:
        loading.load_ops(device="gpu")
    assert "\n" not in str(caught.value)


def test_a_gpu_without_the_library_falls_back_with_the_mend(pretend, caplog):
    pretend()
    assert loading.load_ops(1).device == "cpu"
    assert caplog.text.count("PREDICTOR_CUDA=1 ") == 1


@pytest.mark.parametrize(
    ("cuda_version", "variable", "is_built"),
    [("False", "", False), ("12.6", "", True), ("False", "1", True), ("12.6", "0", False)],
)
def test_setup_follows_paddle_unless_told(tmp_path, monkeypatch, cuda_version, variable, is_built):
    wants_cuda = setup_script()["wants_cuda"]
    (tmp_path / "version").mkdir()
    (tmp_path / "version/__init__.py").write_text(f"major = '3'\ncuda_version     = '{cuda_version}'\n")
    monkeypatch.setitem(wants_cuda.__globals__, "find_paddle", lambda: (tmp_path, "3.3.1"))
    monkeypatch.setenv("PREDICTOR_CUDA", variable)
    assert wants_cuda() == is_built


@pytest.mark.parametrize(
    ("variable", "codes"),
    [
        ("80,90", ["sm_80", "sm_90a", "compute_80"]),
        ("native", ["sm_90a", "compute_90"]),
        ("120 86", ["sm_86", "sm_120", "compute_120"]),
    ],
)
def test_hopper_gets_its_own_code_and_later_cards_get_portable_ptx(monkeypatch, tmp_path, variable, codes):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 9.0; echo 9.0")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("PREDICTOR_CUDA_ARCHS", variable)
    flags = compiling.architecture_flags(compiling.wanted_architectures())
    assert [flag.rpartition("=")[2] for flag in flags] == codes


@pytest.mark.parametrize(("variable", "message"), [("75,80", "from 80 up"), ("native", "needs nvidia-smi")])
def test_architectures_that_cannot_be_built_are_refused(monkeypatch, variable, message):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("PREDICTOR_CUDA_ARCHS", variable)
    with pytest.raises(compiling.BuildError, match=message):
        compiling.wanted_architectures()
