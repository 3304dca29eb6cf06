"""Compiles `custom_ops/` into the package. Everything else is declared in pyproject.toml.

Paddle's own build helper bakes the build environment's paths into the library, and pip deletes that
environment. So the compiler is called directly, and the library finds Paddle's symbols once it is imported.
"""

import contextlib
import importlib.metadata
import importlib.util
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCE = Path("custom_ops")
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
    f"-I{SOURCE}",
]


class BuildError(Exception):
    """Why the ops could not be built, in one line."""


def find_paddle() -> tuple[Path, str]:
    """Paddle's folder and version, without importing it."""
    spec = importlib.util.find_spec("paddle")
    for distribution in ("paddlepaddle", "paddlepaddle-gpu"):
        try:
            version = importlib.metadata.version(distribution)
        except importlib.metadata.PackageNotFoundError:
            continue
        if spec and spec.origin:
            return Path(spec.origin).parent, version
    raise BuildError("Paddle was not installed in the build environment")


def run_compiler(command: list[str]) -> None:
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        raise BuildError(f"the compiler '{command[0]}' could not be run: {error.strerror}") from error
    sys.stderr.write(result.stderr)
    if result.returncode:
        errors = [line for line in result.stderr.splitlines() if "error" in line or "fatal" in line]
        raise BuildError(f"'{command[0]}' failed: {errors[0] if errors else f'exit {result.returncode}'}")


class Commands(NamedTuple):
    """Each is a program and its flags. The files go between the two."""

    compile: tuple[list[str], list[str]]
    link: tuple[list[str], list[str]]


def cxx_commands(compile_flags: list[str], link_flags: list[str]) -> Commands:
    compiler, own = shlex.split(os.environ.get("CXX", "c++")), shlex.split(os.environ.get("CXXFLAGS", ""))
    return Commands(
        (compiler, [*COMPILE_FLAGS, *compile_flags, *own]), (compiler, ["-pthread", *link_flags, *own])
    )


def paddle_flags() -> tuple[list[str], list[str]]:
    """For compiling, and for linking."""
    paddle, _ = find_paddle()
    headers = ["-isystem", str(paddle / "include"), "-isystem", str(paddle / "include" / "third_party")]
    names = ["libphi_core.so", "libcommon.so"]
    return ["-DPADDLE_NO_PYTHON", *headers], [f"-L{paddle / 'libs'}", *(f"-l:{name}" for name in names)]


def architecture_flags() -> list[str]:
    """Code for sm_80 also runs on sm_86 and sm_89, and later cards compile the last one's PTX."""
    names = os.environ.get("PREDICTOR_CUDA_ARCHS", "80,90").replace(",", " ").split()
    if names == ["native"]:
        return ["-arch=native"]
    if not names or not all(name.isdecimal() and int(name) >= 80 for name in names):
        raise BuildError("PREDICTOR_CUDA_ARCHS must be native, or numbers from 80 up, such as 80,90")
    last = max(names, key=int)
    flags = [f"-gencode=arch=compute_{name},code=sm_{name}" for name in names]
    return [*flags, f"-gencode=arch=compute_{last},code=compute_{last}"]


def nvcc_commands() -> Commands:
    in_toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin", "nvcc")
    nvcc = [shutil.which("nvcc") or shutil.which(in_toolkit) or "nvcc", *architecture_flags()]
    own = (SOURCE / "cuda" / "nvcc_flags.txt").read_text(encoding="utf-8").split()
    headers, libraries = paddle_flags()
    own.append("-diag-suppress=20012")  # a needless __host__ in Paddle's own dim.h
    return Commands(
        (nvcc, [*own, f"-I{SOURCE}", "-DPADDLE_WITH_CUDA", *headers]),
        (nvcc, [f"-Xlinker={flag}" for flag in libraries]),
    )


def wants_cuda() -> bool:
    if choice := os.environ.get("PREDICTOR_CUDA"):
        return choice != "0"
    try:
        version_file = (find_paddle()[0] / "version" / "__init__.py").read_text(encoding="utf-8")
    except (BuildError, OSError):
        return False
    return bool(re.search(r"^cuda_version\s*=\s*.\d", version_file, re.MULTILINE))


class Library(NamedTuple):
    title: str
    patterns: tuple[str, ...]  # of its sources, under SOURCE
    commands: Callable[[], Commands]
    error_key: str  # where build_info.json records a failure
    is_wanted: bool = True

    def sources(self) -> list[str]:
        return sorted(str(path) for pattern in self.patterns for path in SOURCE.glob(pattern))

    def build(self, workspace: Path, target: Path) -> None:
        (compiler, compile_flags), (linker, link_flags) = self.commands()
        objects = {source: str(workspace / f"{source.replace(os.sep, '_')}.o") for source in self.sources()}
        commands = [[*compiler, "-c", source, "-o", own, *compile_flags] for source, own in objects.items()]
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            list(pool.map(run_compiler, commands))
        run_compiler([*linker, "-shared", *objects.values(), "-o", str(target), *link_flags])


LIBRARIES = {
    "predictor.ops.cpu_ops": Library(
        "the custom ops", ("bindings/*.cc", "cpu/**/*.cc"), lambda: cxx_commands(*paddle_flags()), "error"
    ),
    "predictor.ops.drafting": Library(
        "the drafting routines", ("drafting/*.cc",), lambda: cxx_commands([], []), "drafting_error"
    ),
    "predictor.ops.cuda_ops": Library(
        "the CUDA ops", ("bindings/*.cu", "cuda/*.cu"), nvcc_commands, "cuda_error", wants_cuda()
    ),
}


class BuildOps(build_ext):  # type: ignore[misc]
    """Builds the libraries and a record of how that went. A failure leaves slower code to run."""

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def run(self) -> None:
        record: dict[str, object] = {"version": 1}
        with contextlib.suppress(BuildError):  # each library that needs Paddle reports it
            record["paddle"] = find_paddle()[1]
        for name, library in LIBRARIES.items():
            target = Path(self.get_ext_fullpath(name))
            for folder in (target.parent, Path(self.build_temp)):
                folder.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)
            try:
                if library.is_wanted:
                    library.build(Path(self.build_temp), target)
            except BuildError as error:
                if os.environ.get("PREDICTOR_REQUIRE_OPS") == "1":
                    raise SystemExit(f"error: {library.title} were not built: {error}") from error
                print(f"warning: {library.title} were not built: {error}", file=sys.stderr)
                record[library.error_key] = str(error)
        folder = Path(self.get_ext_fullpath("predictor.ops.cpu_ops")).parent
        (folder / "build_info.json").write_text(json.dumps(record), encoding="utf-8")


if __name__ == "__main__":
    setup(
        ext_modules=[Extension(name, own.sources()) for name, own in LIBRARIES.items() if own.is_wanted],
        cmdclass={"build_ext": BuildOps},
        # The libraries call only Python's stable ABI, so one wheel serves every version.
        options={"bdist_wheel": {"py_limited_api": "cp310"}},
    )
