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
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))
from custom_ops import compiling
from custom_ops.compiling import BuildError, Commands, cxx_commands

SOURCE = Path("custom_ops")  # setuptools takes relative paths only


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


def paddle_flags() -> tuple[list[str], list[str]]:
    """For compiling, and for linking."""
    paddle, _ = find_paddle()
    headers = ["-isystem", str(paddle / "include"), "-isystem", str(paddle / "include" / "third_party")]
    return ["-DPADDLE_NO_PYTHON", *headers], [f"-L{paddle / 'libs'}", "-lphi_core", "-lcommon"]


def nvcc_commands() -> Commands:
    targets = compiling.architecture_flags(compiling.wanted_architectures())
    headers, libraries = paddle_flags()
    quiet = "-diag-suppress=20012"  # a needless __host__ in Paddle's own dim.h
    return compiling.nvcc_commands(targets, [quiet, "-DPADDLE_WITH_CUDA", *headers], libraries)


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
        commands = self.commands()
        compiling.link(compiling.compile_all(self.sources(), commands, workspace), commands, target)


LIBRARIES = {
    "predictor.ops.cpu_ops": Library(
        "the custom ops", ("bindings/*.cc", "cpu/**/*.cc"), lambda: cxx_commands(*paddle_flags()), "error"
    ),
    "predictor.ops.drafting": Library(
        "the drafting routines", ("drafting/*.cc",), cxx_commands, "drafting_error"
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
