"""Paddle, imported without its start-up noise."""

import contextlib
import importlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from predictor.errors import PredictorError
from predictor.installation import extra_command
from predictor.ops.operands import Tensor


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Paddle's C++ and the programs that it starts write to the descriptor, not through sys.stderr."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        sink = stack.enter_context(open(os.devnull, "w", encoding="utf-8"))
        root = logging.getLogger()  # Paddle gives it a handler and lowers its level
        stack.callback(root.setLevel, root.level)
        stack.callback(setattr, root, "handlers", [*root.handlers])
        with contextlib.suppress(OSError, AttributeError):  # the process has no stderr
            sys.stderr.flush()
            saved = os.dup(2)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, 2)
            os.dup2(sink.fileno(), 2)
        yield


def import_paddle() -> Any:
    is_ours = "paddle" not in sys.modules
    try:
        with silenced():
            module = importlib.import_module("paddle")
    except ImportError as error:
        cause = "is not installed" if error.name == "paddle" else f"does not import ({error})"
        raise PredictorError(
            f"Paddle {' '.join(cause.split())}; for a GPU see docs/gpu.md, "
            f"and otherwise run {extra_command('cpu')}"
        ) from error
    if is_ours:
        module.disable_signal_handler()  # it answers SIGTERM with a C++ stack trace
        module.set_device("cpu")  # a GPU build starts on the GPU; the CUDA ops name their place themselves
    return module


paddle = import_paddle()
_CPU = paddle.CPUPlace()
# Paddle wraps this constructor in Python, and each call through the wrapper leaks 64 bytes.
_construct = getattr(paddle, "original_init", paddle.Tensor.__init__)
# The function behind the wrappers that Paddle generates; they add only time.
run_custom_op = paddle._C_ops._run_custom_op


def share(array: NDArray[Any]) -> Tensor:
    """A CPU tensor on a C-contiguous array's own memory, which it keeps alive. uint16 is bfloat16."""
    tensor = paddle.Tensor.__new__(paddle.Tensor)
    _construct(tensor, array, _CPU, False, True)
    return tensor


def copy_to(array: NDArray[Any], place: Any) -> Tensor:
    """Not by `to_tensor`, which leaves an array of one element on the default device."""
    tensor = paddle.Tensor.__new__(paddle.Tensor)
    _construct(tensor, np.ascontiguousarray(array), place, False, False)
    return tensor
