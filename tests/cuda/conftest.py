import ctypes
import json
import platform
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks.cuda.libraries import Libraries, emulation_commands
from benchmarks.cuda.stand_in import Controls
from custom_ops.compiling import SOURCE
from predictor.ops import loading
from tests.cuda.builds import require, setup_script


@pytest.fixture(scope="session")
def build_dir(tmp_path_factory):
    require(platform.machine() == "x86_64" and shutil.which("g++"), "the emulation needs x86-64 and g++ 12")
    return tmp_path_factory.mktemp("emulated")


@pytest.fixture(scope="session")
def emulated_library(build_dir):
    """The CUDA library for the real Paddle, with the CPU as its GPU."""
    from predictor.ops.framework import paddle

    libraries, (headers, needed) = Libraries(build_dir), setup_script()["paddle_flags"]()
    commands = emulation_commands([f"-I{Path(__file__).with_name('on_cpu_paddle')}", *headers], needed)
    bindings = libraries.objects([SOURCE / "bindings/cuda_ops.cu"], commands)
    (build_dir / "build_info.json").write_text(json.dumps({"version": 1, "paddle": paddle.__version__}))
    return libraries.link([*libraries.emulated_kernels(), *bindings], commands)


@pytest.fixture
def gpu_paddle(emulated_library, monkeypatch):
    """Makes Paddle look like a GPU build with one card. Returns the flags that only such a build has."""
    from predictor.ops.framework import paddle

    card, flags = SimpleNamespace(name="emulated", major=9, minor=0), {"FLAGS_selected_gpus": ""}
    monkeypatch.delenv("PREDICTOR_KERNELS", raising=False)
    monkeypatch.setattr(loading, "CUDA_LIBRARY", emulated_library)
    monkeypatch.setattr(paddle, "is_compiled_with_cuda", lambda: True)
    monkeypatch.setattr(paddle, "CUDAPlace", lambda index: paddle.CPUPlace())
    monkeypatch.setattr(paddle, "get_flags", lambda name: {name: flags[name]})
    monkeypatch.setattr(paddle, "set_flags", flags.update)
    monkeypatch.setattr(paddle.device.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(paddle.device.cuda, "get_device_properties", lambda index: card)
    return flags


@pytest.fixture
def ops(gpu_paddle):
    """Without the check at start, which takes seconds under emulation."""
    return loading._load_cuda_ops()


@pytest.fixture
def controls(emulated_library, ops):
    controls = Controls.of(ctypes.CDLL(str(emulated_library)))
    free_bytes = controls.free_bytes
    yield controls
    controls.is_reversed, controls.free_bytes = False, free_bytes
