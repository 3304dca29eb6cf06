"""Text that is piped to the command, told from a standard input that was only inherited."""

from __future__ import annotations

import contextlib
import glob
import logging
import os
import select
import stat
import sys
import time
from collections.abc import Iterable

from predictor.files.reading import read_standard_input

MAX_PIPED_MIB = 64
PATIENCE_SECONDS = 1.0

logger = logging.getLogger("predictor")


def piped_text(since: float, paths: Iterable[str]) -> str:
    """Without its last line end, or "" if there is none. Reading a terminal is never begun.

    A command earlier in a pipeline gets as long as it takes. Anything else, such as a parent that left a pipe
    open, gets until PATIENCE_SECONDS after `since`. If one of `paths` is standard input, the text is its own.
    """
    try:
        descriptor = sys.stdin.fileno()
        own = os.fstat(descriptor)
    except (AttributeError, OSError, ValueError):  # it is closed, or no file
        return ""
    if any(os.path.exists(path) and os.path.samestat(os.stat(path), own) for path in paths):
        return ""
    if stat.S_ISREG(own.st_mode):
        if os.lseek(descriptor, 0, os.SEEK_CUR):  # another is reading it, as in `while read ...; done < FILE`
            return ""
    elif not (stat.S_ISFIFO(own.st_mode) or stat.S_ISSOCK(own.st_mode)):
        return ""
    elif not _is_sent(descriptor, since + PATIENCE_SECONDS):
        logger.warning(
            "standard input is open but silent, so it is left unread; `cat | predictor` would wait"
        )
        return ""
    text = read_standard_input(MAX_PIPED_MIB)
    return "" if text.isspace() else text.removesuffix("\n")


def _is_sent(descriptor: int, deadline: float) -> bool:
    def is_ready(seconds: float) -> bool:
        return bool(select.select([descriptor], [], [], max(seconds, 0))[0])

    # Once more at the end, since the writer may have finished while it was looked for.
    return is_ready(deadline - time.monotonic()) or _is_an_output(descriptor) or is_ready(0)


def _is_an_output(descriptor: int) -> bool:
    """Whether the pipe is some process's standard output. Only Linux tells, so elsewhere it may be."""
    try:
        pipe = os.readlink(f"/proc/self/fd/{descriptor}")
    except OSError:
        return True
    if pipe.startswith("socket:"):  # its other end has another name
        return False
    for output in glob.iglob("/proc/[0-9]*/fd/1"):
        with contextlib.suppress(OSError):  # it has ended, or is another user's
            if os.readlink(output) == pipe:
                return True
    return False
