"""Picks the ops to run on: the compiled library if it loads, and otherwise the plain twins."""

import ctypes
import functools
import itertools
import json
import logging
import os
import struct
from pathlib import Path

from predictor.errors import PredictorError
from predictor.ops.interface import Ops
from predictor.ops.machine import usable_cores

LIBRARY = Path(__file__).with_name("cpu_ops.so")
REBUILD = (
    "with a C++17 compiler installed, run "
    "pip install --force-reinstall --no-deps --no-build-isolation . in the project's folder"
)


class LibraryError(Exception):
    """Why the compiled ops can't be used."""


def _is_cut_short(library: Path) -> bool:
    """Loading such a file kills the process. A whole 64-bit ELF file ends with its section headers."""
    with library.open("rb") as file:
        magic, start, size, count = struct.unpack("=5s35xQ10xHH", file.read(62).ljust(62, b"\0"))
    return bool(magic == b"\x7fELF\x02" and start + size * count > library.stat().st_size)


@functools.cache
def instruction_sets(library: Path = LIBRARY) -> tuple[str, ...]:
    """Registers the library's ops with Paddle. Returns the kernels that this CPU can run, fastest last."""
    from predictor.ops.framework import paddle

    try:
        record = json.loads(library.with_name("build_info.json").read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise LibraryError(f"they were never built in {library.parent}") from error
    if "error" in record:
        raise LibraryError(f"their build failed ({record['error']})")
    # Checked first: Paddle's C++ interface is not stable, so a mismatched library can crash as it loads.
    if record["paddle"] != paddle.__version__:
        raise LibraryError(f"they were built for Paddle {record['paddle']}, not {paddle.__version__}")
    try:
        if _is_cut_short(library):
            raise LibraryError(f"their library {library} is cut short")
        name_of = ctypes.CDLL(str(library)).predictor_instruction_set
        paddle.base.core.load_op_meta_info_and_register_op(str(library))
    except (OSError, RuntimeError, AttributeError) as error:
        raise LibraryError(f"their library does not load ({' '.join(str(error).split())})") from error
    name_of.restype = ctypes.c_char_p
    return tuple(name.decode() for name in itertools.takewhile(bool, map(name_of, itertools.count())))


def load_ops(threads: int | None = None, kernels: str | None = None, library: Path = LIBRARY) -> Ops:
    """`kernels` is an instruction set or "plain"; by default PREDICTOR_KERNELS, or else the fastest."""
    from predictor.ops.native import NativeOps
    from predictor.ops.plain import PlainOps

    threads = threads or min(usable_cores(), 256)
    kernels = kernels or os.environ.get("PREDICTOR_KERNELS")
    if kernels == "plain":
        return PlainOps(threads)
    try:
        names = instruction_sets(library)
    except LibraryError as error:
        if kernels or os.environ.get("PREDICTOR_REQUIRE_OPS") == "1":
            raise PredictorError(f"the custom ops are required, but {error}; {REBUILD}") from error
        logging.getLogger("predictor").warning(
            "the custom ops can't be used: %s. Plain Paddle runs instead: many times slower, with float32 "
            "memory use, and speculation may change the answer. To mend it, %s",
            error,
            REBUILD,
        )
        return PlainOps(threads)
    kernels = kernels or names[-1]
    if kernels not in names:
        raise PredictorError(
            f"PREDICTOR_KERNELS is {kernels!r}, which this CPU can't run; use {', '.join(names)} or plain"
        )
    return NativeOps(kernels, names.index(kernels), threads)
