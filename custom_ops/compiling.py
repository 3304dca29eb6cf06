"""How the sources in this folder are compiled, for setup.py and for the GPU proof. It needs no package."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

SOURCE = Path(__file__).resolve().parent
COMPILE_FLAGS = [
    "-std=c++17",
    "-O2",
    "-fPIC",
    "-pthread",
    "-fvisibility=hidden",
    "-ffp-contract=off",  # the compiler may not fuse differently in two tiles: results must match to the bit
    "-fno-math-errno",
    "-Wall",
    "-Wextra",
]

NVCC_FLAGS = [
    "-std=c++17",
    "-O2",
    "--fmad=false",  # as -ffp-contract=off
    "--expt-relaxed-constexpr",
    "-Xcompiler=-fPIC,-fvisibility=hidden,-Wall,-Wextra",
]


class BuildError(Exception):
    """Why the ops could not be built, in one line."""


class Commands(NamedTuple):
    """Each is a program and its flags."""

    compile: tuple[list[str], list[str]]
    link: tuple[list[str], list[str]]


def run_program(command: list[str]) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        raise BuildError(f"the compiler '{command[0]}' could not be run: {error.strerror}") from error
    sys.stderr.write(result.stderr)
    if result.returncode:
        errors = [line for line in result.stderr.splitlines() if "error" in line or "fatal" in line]
        raise BuildError(f"'{command[0]}' failed: {errors[0] if errors else f'exit {result.returncode}'}")
    # ptxas only remarks on it, though the product then runs at a fraction of its speed.
    if remark := re.search(r"\((C75\d\d)\).*wgmma.*serialized", result.stdout + result.stderr):
        raise BuildError(
            f"nvcc serialized the wgmma instructions ({remark[1]}); use nvcc 13, or PREDICTOR_CUDA_ARCHS=80"
        )
    return result.stdout


def _own_headers() -> str:
    """Searched last, so that a build can replace a header. Relative, as error messages quote it."""
    return f"-I{os.path.relpath(SOURCE)}"


def cxx_commands(compile_flags: Sequence[str] = (), link_flags: Sequence[str] = ()) -> Commands:
    compiler, own = shlex.split(os.environ.get("CXX", "c++")), shlex.split(os.environ.get("CXXFLAGS", ""))
    # Python's symbols come from the process that loads the library, which Apple's linker must be told.
    lookup = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
    return Commands(
        (compiler, [*COMPILE_FLAGS, *compile_flags, _own_headers(), *own]),
        (compiler, ["-pthread", *lookup, *link_flags, *own]),
    )


def wanted_architectures() -> list[int]:
    names = os.environ.get("PREDICTOR_CUDA_ARCHS", "80,90").replace(",", " ").split()
    if names == ["native"]:  # nvcc's own -arch=native would leave out Hopper's instructions
        if not shutil.which("nvidia-smi"):
            raise BuildError("PREDICTOR_CUDA_ARCHS=native needs nvidia-smi; give numbers, such as 80,90")
        cards = run_program(["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"])
        names = cards.replace(".", "").split()
    if not names or not all(name.isdecimal() and int(name) >= 80 for name in names):
        raise BuildError("PREDICTOR_CUDA_ARCHS must be native, or numbers from 80 up, such as 80,90")
    return sorted(set(map(int, names)))


def architecture_flags(architectures: Sequence[int]) -> list[str]:
    """sm_90a has Hopper's path, and the others the portable one. Code for sm_80 also runs on sm_86 and sm_89.

    Later cards compile the portable PTX, as that of sm_90a runs nowhere else.
    """
    names = ["90a" if number == 90 else str(number) for number in architectures]
    last = max((number for number in architectures if number != 90), default=90)
    flags = [f"-gencode=arch=compute_{name},code=sm_{name}" for name in names]
    return [*flags, f"-gencode=arch=compute_{last},code=compute_{last}"]


def find_nvcc() -> str:
    in_toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin", "nvcc")
    return shutil.which("nvcc") or shutil.which(in_toolkit) or "nvcc"


def nvcc_commands(
    targets: Sequence[str], compile_flags: Sequence[str] = (), link_flags: Sequence[str] = ()
) -> Commands:
    nvcc = [find_nvcc(), *targets]
    return Commands(
        (nvcc, [*NVCC_FLAGS, *compile_flags, _own_headers()]),
        (nvcc, [f"-Xlinker={flag}" for flag in link_flags]),
    )


def compile_all(sources: Sequence[str | Path], commands: Commands, workspace: Path) -> list[Path]:
    """Returns the objects, in order."""
    compiler, flags = commands.compile
    objects = [workspace / f"{Path(source).parent.name}_{Path(source).name}.o" for source in sources]
    pairs = zip(sources, objects, strict=True)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        list(pool.map(run_program, ([*compiler, *flags, "-c", str(a), "-o", str(b)] for a, b in pairs)))
    return objects


def link(objects: Sequence[Path], commands: Commands, target: Path) -> Path:
    linker, flags = commands.link
    run_program([*linker, "-shared", *map(str, objects), "-o", str(target), *flags])
    return target
