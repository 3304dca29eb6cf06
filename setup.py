"""Compiles `custom_ops/` into the package. Everything else is declared in pyproject.toml.

Paddle's own build helper bakes the build environment's paths into the library, and pip deletes that
environment. So the compiler is called directly, and the library finds Paddle's symbols once it is imported.
"""

import importlib.metadata
import importlib.util
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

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
    "-DPADDLE_NO_PYTHON",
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


def run_compiler(arguments: list[str]) -> None:
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    command = [*compiler, *arguments, *shlex.split(os.environ.get("CXXFLAGS", ""))]
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        raise BuildError(f"the C++ compiler '{compiler[0]}' could not be run: {error.strerror}") from error
    sys.stderr.write(result.stderr)
    if result.returncode:
        errors = [line for line in result.stderr.splitlines() if "error" in line]
        raise BuildError(f"'{compiler[0]}' failed: {errors[0] if errors else f'exit {result.returncode}'}")


def compile_library(sources: list[str], paddle: Path, workspace: Path, library: Path) -> None:
    includes = ["-isystem", str(paddle / "include"), "-isystem", str(paddle / "include" / "third_party")]
    objects = [str(workspace / Path(source).with_suffix(".o").name) for source in sources]
    commands = [
        [*COMPILE_FLAGS, *includes, "-c", source, "-o", target]
        for source, target in zip(sources, objects, strict=True)
    ]
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        list(pool.map(run_compiler, commands))
    libraries = [f"-L{paddle / 'libs'}", "-l:libphi_core.so", "-l:libcommon.so"]
    run_compiler(["-shared", "-pthread", *objects, *libraries, "-o", str(library)])


class BuildOps(build_ext):  # type: ignore[misc]
    """Builds the library and a record of how that went. A failure leaves the plain Paddle twins to run."""

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def run(self) -> None:
        (extension,) = self.extensions
        library = Path(self.get_ext_fullpath(extension.name))
        for folder in (library.parent, Path(self.build_temp)):
            folder.mkdir(parents=True, exist_ok=True)
        library.unlink(missing_ok=True)
        record: dict[str, object] = {"version": 1}
        try:
            paddle, record["paddle"] = find_paddle()
            compile_library(extension.sources, paddle, Path(self.build_temp), library)
        except BuildError as error:
            if os.environ.get("PREDICTOR_REQUIRE_OPS") == "1":
                raise SystemExit(f"error: the custom ops were not built: {error}") from error
            print(f"warning: the custom ops were not built: {error}", file=sys.stderr)
            record["error"] = str(error)
        library.with_name("build_info.json").write_text(json.dumps(record), encoding="utf-8")


setup(
    ext_modules=[Extension("predictor.ops.cpu_ops", sorted(str(path) for path in SOURCE.rglob("*.cc")))],
    cmdclass={"build_ext": BuildOps},
)
