"""Picks the ops to run on: the compiled library if it loads, and otherwise the plain twins."""

import ctypes
import functools
import itertools
import json
import logging
import os
import struct
from pathlib import Path

from predictor.errors import PredictorError, one_line
from predictor.installation import rebuild_command
from predictor.ops.cuda import CudaOps
from predictor.ops.interface import Ops
from predictor.ops.machine import usable_cores
from predictor.ops.native import NativeOps
from predictor.ops.start_check import check_against

LIBRARY = Path(__file__).with_name("cpu_ops.so")
CUDA_LIBRARY = LIBRARY.with_name("cuda_ops.so")


def how_to_rebuild() -> str:
    return f"with a C++17 compiler installed, run {rebuild_command()}"


class LibraryError(Exception):
    """Why the compiled ops can't be used."""


def _is_cut_short(library: Path) -> bool:
    """Loading such a file kills the process. A whole 64-bit ELF file ends with its section headers."""
    with library.open("rb") as file:
        magic, start, size, count = struct.unpack("=5s35xQ10xHH", file.read(62).ljust(62, b"\0"))
    return bool(magic == b"\x7fELF\x02" and start + size * count > library.stat().st_size)


@functools.cache
def _register(library: Path, symbol: str, error_key: str) -> ctypes.CDLL:
    """Gives Paddle the ops of a library that has `symbol`. A failed build is recorded under `error_key`."""
    from predictor.ops.framework import paddle

    try:
        record = json.loads(library.with_name("build_info.json").read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise LibraryError(f"they were never built in {library.parent}") from error
    if error_key in record:
        raise LibraryError(f"their build failed ({record[error_key]})")
    # Checked first: Paddle's C++ interface is not stable, so a mismatched library can crash as it loads.
    if record.get("paddle") != paddle.__version__:
        raise LibraryError(f"they were built for Paddle {record.get('paddle')}, not {paddle.__version__}")
    try:
        if _is_cut_short(library):
            raise LibraryError(f"their library {library} is cut short")
        handle = ctypes.CDLL(str(library))
        getattr(handle, symbol)
        paddle.base.core.load_op_meta_info_and_register_op(str(library))
    except (OSError, RuntimeError, AttributeError) as error:
        cause = one_line(error) if library.exists() else f"{library.name} was not built"
        raise LibraryError(f"their library does not load ({cause})") from error
    return handle


def instruction_sets(library: Path = LIBRARY) -> tuple[str, ...]:
    return instruction_sets_in(_register(library, "predictor_instruction_set", "error"))


def instruction_sets_in(library: ctypes.CDLL) -> tuple[str, ...]:
    """The CPU library's kernels that this CPU can run, fastest last."""
    name_of = library.predictor_instruction_set
    name_of.restype = ctypes.c_char_p
    return tuple(name.decode() for name in itertools.takewhile(bool, map(name_of, itertools.count())))


def cuda_library(library: Path) -> ctypes.CDLL:
    return _register(library, "predictor_cuda_free_memory", "cuda_error")


def _load_cuda_ops() -> Ops:
    from predictor.ops import framework
    from predictor.ops.framework import paddle
    from predictor.ops.gpu_memory import PaddleGpuMemory

    if not paddle.is_compiled_with_cuda():
        raise PredictorError(
            "device gpu needs paddlepaddle-gpu, and this Paddle has no CUDA; "
            "install it as docs/gpu.md says, or use device cpu"
        )
    if not paddle.device.cuda.device_count():
        raise PredictorError(
            "device gpu finds no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES, or use device cpu"
        )
    card = paddle.device.cuda.get_device_properties(0)
    if card.major < 8:
        raise PredictorError(
            f"the CUDA ops need compute capability 8.0, and {card.name} has {card.major}.{card.minor}; "
            "use device cpu"
        )
    try:
        library = cuda_library(CUDA_LIBRARY)
    except LibraryError as error:
        mend = f"with nvcc on PATH, run {rebuild_command('PREDICTOR_CUDA=1')}"
        raise PredictorError(f"the CUDA ops can't be used: {error}; {mend}") from error
    ops = CudaOps(framework, PaddleGpuMemory(card.name), library, card.name)
    ops.free_memory()  # the library's first call into CUDA, which fails if the driver is too old for it
    return ops


def load_ops(
    threads: int | None = None, kernels: str | None = None, library: Path = LIBRARY, device: str | None = None
) -> Ops:
    """`kernels` is an instruction set or "plain"; by default PREDICTOR_KERNELS, or else the fastest.

    With no `device`, it is the GPU if Paddle sees one, no CPU kernels are named, and it agrees with the CPU.
    """
    from predictor.ops.framework import paddle

    kernels = kernels or os.environ.get("PREDICTOR_KERNELS")
    if device == "gpu":
        gpu = _load_cuda_ops()
        check_against(gpu, _load_cpu_ops(threads, None, library))
        return gpu
    cpu = _load_cpu_ops(threads, kernels, library)
    if not device and not kernels and paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count():
        try:
            check_against(gpu := _load_cuda_ops(), cpu)
            return gpu
        except PredictorError as error:
            logging.getLogger("predictor").warning("running on the CPU, because %s", error)
    return cpu


def _load_cpu_ops(threads: int | None, kernels: str | None, library: Path) -> Ops:
    from predictor.ops import framework
    from predictor.ops.plain import PlainOps

    threads = threads or min(usable_cores(), 256)
    if kernels == "plain":
        return PlainOps(threads)
    try:
        names = instruction_sets(library)
    except LibraryError as error:
        if kernels or os.environ.get("PREDICTOR_REQUIRE_OPS") == "1":
            raise PredictorError(f"the custom ops are required, but {error}; {how_to_rebuild()}") from error
        logging.getLogger("predictor").warning(
            "the custom ops can't be used: %s. Plain Paddle runs instead: many times slower, with float32 "
            "memory use, and speculation may change the answer. To mend it, %s",
            error,
            how_to_rebuild(),
        )
        return PlainOps(threads)
    kernels = kernels or names[-1]
    if kernels not in names:
        raise PredictorError(
            f"PREDICTOR_KERNELS is {kernels!r}, which this CPU can't run; use {', '.join(names)} or plain"
        )
    return NativeOps(framework, kernels, names.index(kernels), threads)
