"""Compiles the CUDA sources for the CPU, against the emulation."""

import os
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SOURCE = ROOT / "custom_ops"
PROOF = ROOT / "benchmarks/cuda"
EMULATION = Path(__file__).with_name("emulation")
KERNELS = sorted(SOURCE.glob("cuda/*.cu"))
FLAGS = ["-std=c++17", "-O1", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-fno-strict-aliasing"]
FLAGS += ["-Wall", "-Wextra", "-Werror", "-Wno-unknown-pragmas", f"-I{EMULATION}", f"-I{SOURCE}"]
# A wide load must be aligned on a GPU, so that is checked too.
SANITIZE = ["-fsanitize=address,alignment", "-fno-sanitize-recover=all"]


def require(is_there, reason):
    if not is_there:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def run(command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def setup_script():
    return runpy.run_path(str(ROOT / "setup.py"))


def compile_all(sources, folder, flags):
    def compile_one(source):
        target = folder / f"{source.stem}.o"
        # The scheduler and the fragments are not under test, and are where the time goes.
        own = ["-O3"] if source.parent == EMULATION else flags
        run(["g++", *FLAGS, *own, "-x", "c++", "-c", source, "-o", target])
        return target

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(zip((source.name for source in sources), pool.map(compile_one, sources), strict=True))


def link(objects, library, flags):
    run(["g++", "-shared", *objects.values(), *flags, "-o", library])
    return library


def run_sanitized(library, names, is_reversed):
    """Runs the GPU proof's checks in a process of their own, as AddressSanitizer must be loaded first."""
    script = (
        "import ctypes, checks, probe\n"
        f"emulated = probe.Probe({str(library)!r})\n"
        f"(ctypes.c_int64 * 2).in_dll(emulated.library, 'emulation_controls')[:] = {is_reversed}, True\n"
        f"checks.run_checks(emulated, {names!r} or checks.CHECKS)"
    )
    preload = " ".join(run(["g++", f"-print-file-name={n}"]).strip() for n in ("libasan.so", "libstdc++.so"))
    options = {"LD_PRELOAD": preload, "ASAN_OPTIONS": "detect_leaks=0", "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-c", script]
    return subprocess.run(
        command, cwd=PROOF, env=os.environ | options, capture_output=True, text=True, check=False
    )
