"""The process's side of a command: standard output, standard error and signals."""

from __future__ import annotations

import contextlib
import io
import logging
import re
import signal
import sys
import threading
from collections.abc import Iterator
from typing import NoReturn

from tqdm import tqdm

from predictor.errors import PredictorError

GREEN, UNCOLORED, _DEFAULT_COLOR = "\x1b[32m", "", "\x1b[39m"
_DIM, _UNDIMMED = "\x1b[2m", "\x1b[22m"
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Terminated(KeyboardInterrupt):
    """SIGTERM, which unwinds a command just as Ctrl-C does."""


def interrupt_behind(error: BaseException) -> KeyboardInterrupt | None:
    """A library that is interrupted as it loads may raise an error of its own, such as ImportError."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, KeyboardInterrupt):
        if isinstance(error, PredictorError) and not cause.__cause__:
            return None
        cause = cause.__cause__ or cause.__context__
    return cause


def say(line: str) -> None:
    """Prints one line to standard error, above the progress bar if there is one."""
    tqdm.write(_inert(line).replace("\n", "\\n"), file=sys.stderr)


def show(text: str, color: str | None = None) -> None:
    """Writes text to standard output at once. Without a colour, a pipe or a file gets it unchanged."""
    if color is not None or sys.stdout.isatty():
        text = _inert(text.replace("\r", ""))
    try:
        sys.stdout.write(f"{color}{text}{_DEFAULT_COLOR}" if color else text)
        sys.stdout.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        raise PredictorError(f"cannot write to standard output: {error.strerror}") from None


def murmur(text: str) -> None:
    """Writes text to standard error at once, dimly on a terminal."""
    text = _inert(text.replace("\r", ""))
    print(f"{_DIM}{text}{_UNDIMMED}" if sys.stderr.isatty() else text, end="", file=sys.stderr, flush=True)


def _inert(text: str) -> str:
    """Spells out control characters, with which text could otherwise command the terminal."""
    return _CONTROLS.sub(lambda match: f"\\x{ord(match.group()):02x}", text)


def progress_bar(total: int, done: int) -> tqdm[NoReturn]:
    seconds_between_updates = 0.1 if sys.stderr.isatty() else 30  # a log file keeps every update
    return tqdm(
        total=total,
        initial=done,
        unit="prompt",
        file=sys.stderr,
        mininterval=seconds_between_updates,
        miniters=1,
        dynamic_ncols=True,
    )


def unwind_on_sigterm() -> None:
    def terminate(*_: object) -> NoReturn:
        raise Terminated

    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, terminate)


class _WarningLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"predictor: {record.levelname.lower()}: {record.getMessage()}")


@contextlib.contextmanager
def console_session() -> Iterator[None]:
    """Sets the process up for a command, and hands its logger and SIGTERM back afterwards."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack characters that a model writes
        sys.stdout.reconfigure(errors="backslashreplace")
    logger, handler = logging.getLogger("predictor"), _WarningLines()
    propagated, on_sigterm = logger.propagate, signal.getsignal(signal.SIGTERM)
    logger.addHandler(handler)
    logger.propagate = False  # a library may give the root logger a handler, which would repeat each line
    unwind_on_sigterm()
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = propagated
        if signal.getsignal(signal.SIGTERM) is not on_sigterm:
            signal.signal(signal.SIGTERM, on_sigterm or signal.SIG_DFL)
