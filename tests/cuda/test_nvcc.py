"""The real build, as far as it goes without a GPU."""

import re
import shutil

import pytest

from benchmarks.cuda.libraries import BARE, BINDINGS, KERNELS, ROOT
from benchmarks.cuda.stand_in import StandIn, cuda_ops
from custom_ops import compiling
from predictor.errors import PredictorError
from tests.cuda.builds import require, setup_script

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
        for architecture in ("sm_80", "sm_90a"):
            assert re.search(f"Compiling entry function '\\w*{name}\\w*' for '{architecture}'", log)
    spills = re.findall(r"Function properties for (\w+)\s+\d+ bytes stack frame, (\d+) bytes spill", log)
    assert len(spills) > 2 * len(kernels)
    assert [name for name, size in spills if int(size)] == []
    assert "predictor_cuda_free_memory" in compiling.run_program(["nm", "-D", str(tmp_path / "cuda_ops.so")])

    # The GPU proof links the same kernels with its stand-in for Paddle, and they load without a driver.
    commands = compiling.nvcc_commands(["-arch=sm_80"], [f"-I{BARE}", "-DBARE_GPU"])
    objects = [*tmp_path.glob("cuda_*.cu.o"), *compiling.compile_all(BINDINGS, commands, tmp_path)]
    stand_in = StandIn(compiling.link(objects, commands, tmp_path / "bare.so"))
    assert "warning" not in capsys.readouterr().err
    if not shutil.which("nvidia-smi"):
        with pytest.raises(PredictorError, match="the GPU can't be used"):
            cuda_ops(stand_in, "none").free_memory()


def test_serialized_wgmma_fails_the_build(tmp_path):
    (tmp_path / "serial.cu").write_text("""
#include "cuda/ptx.h"
using namespace predictor::cuda;
__global__ void Kernel(float* out, const uint32_t* a, uint64_t b) {
  float sums[16];
  BeginGroup();
  GroupMultiply<false, 32>(sums, a, b, 0);
  sums[0] = out[0];  // while the product is under way
  GroupMultiply<false, 32>(sums, a, b, 1);
  CommitGroup();
  AwaitGroups<0>();
  for (float sum : sums) *out++ = sum;
}""")
    commands = compiling.nvcc_commands(["-gencode=arch=compute_90a,code=sm_90a"])
    with pytest.raises(compiling.BuildError, match="serialized the wgmma"):
        compiling.compile_all([tmp_path / "serial.cu"], commands, tmp_path)
