import ctypes
import json
import platform
import shutil

import pytest

from tests.cuda.builds import EMULATION, KERNELS, SOURCE, compile_all, link, require, setup_script


class Controls(ctypes.Structure):
    """As in emulation/runtime.cc."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            "is_reversed",
            "is_deferred",
            "free_bytes",
            "allocations",
            "synchronisations",
            "fetched_bytes",
        )
    )


@pytest.fixture(scope="session")
def emulation_tools():
    require(platform.machine() == "x86_64" and shutil.which("g++"), "the emulation needs x86-64 and g++ 12")


@pytest.fixture(scope="session")
def emulated_library(emulation_tools, tmp_path_factory):
    """The CUDA library, bindings included, with the CPU as its GPU."""
    from predictor.ops.framework import paddle

    folder = tmp_path_factory.mktemp("emulated")
    headers, libraries = setup_script()["paddle_flags"]()
    sources = [SOURCE / "bindings/cuda_ops.cu", *KERNELS, EMULATION / "runtime.cc"]
    (folder / "build_info.json").write_text(json.dumps({"version": 1, "paddle": paddle.__version__}))
    return link(compile_all(sources, folder, headers), folder / "cuda_ops.so", libraries)


@pytest.fixture
def ops(emulated_library):
    from predictor.ops.cuda import CudaOps
    from predictor.ops.framework import paddle
    from predictor.ops.loading import cuda_library

    return CudaOps(cuda_library(emulated_library), "emulated", paddle.CPUPlace())


@pytest.fixture
def controls(emulated_library, ops):
    controls = Controls.in_dll(ctypes.CDLL(str(emulated_library)), "emulation_controls")
    free_bytes = controls.free_bytes
    yield controls
    controls.is_reversed, controls.free_bytes = False, free_bytes
