"""Writes files without losing what is in them."""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import secrets
import stat
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from predictor.errors import PredictorError

Paths = Mapping[str, str | None]  # by the name that a message gives each, usually its option's


def lock(descriptor: int, complaint: str) -> None:
    """Until it is closed. The complaint is raised if another process has it."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise PredictorError(complaint) from None
        except OSError:
            pass  # some network file systems have no locks


def open_like(path: str | Path, like: str | Path | None, mode: int = 0o666, how: str = "a") -> io.FileIO:
    """Opens for writing, with the mode and group of the file `like`. Without one, a new file has `mode`."""
    model = os.stat(like) if like is not None and os.path.isfile(like) else None
    first_mode = mode if model is None else 0o600  # whoever opens it early could read it for good
    file = io.FileIO(path, how, opener=lambda name, flags: os.open(name, flags, first_mode))
    if model is not None:
        with contextlib.suppress(OSError):  # not ours to change, or the file system has no owners
            os.fchown(file.fileno(), -1, model.st_gid)
        with contextlib.suppress(OSError):
            os.fchmod(file.fileno(), stat.S_IMODE(model.st_mode))
    return file


def write_all(file: io.FileIO, content: bytes) -> None:
    """Unbuffered, so that it outlives a kill as soon as this returns."""
    rest = memoryview(content)
    while rest:
        rest = rest[file.write(rest) :]


def replace_file(path: Path, content: bytes, mode: int = 0o666, like: str | None = None) -> None:
    """A kill leaves either the old file or the new one, and of two writers at once, one wins whole.

    It takes the permissions of the file `like`, or else keeps its own. A new one has `mode`.
    """
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with open_like(partial, like or path, mode, "x") as file:
            write_all(file, content)
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def is_partial(path: Path) -> bool:
    """Whether a killed `replace_file` left this."""
    return path.match(".*.????????.partial")


def numbered(option: str, paths: Iterable[str]) -> dict[str, str]:
    """The paths of a repeated option, by the names that a message would give them."""
    return {f"{option} {number}" if number > 1 else option: path for number, path in enumerate(paths, 1)}


def refuse_shared_files(written: Paths, read: Paths, output: Paths | None = None) -> None:
    """Keeps a run from writing two things to one file, or to a file that it reads.

    `output` has the files that --output_file decides, and `written` the others. None need exist yet.
    """
    output = output or {}
    written = {**written, **output}
    paths = {**written, **read}
    if paths.get("data_file") == "-":
        paths["data_file"] = "/dev/stdin"
    for first, second in [*itertools.combinations(written, 2), *itertools.product(written, read)]:
        if not _is_one_file(paths[first], paths[second]):
            continue
        if first in output and second in read:
            raise PredictorError(f"the output would overwrite the input {read[second]}; change --output_file")
        raise PredictorError(f"{first} and {second} are both {paths[first]}; give {first} another file")


def _is_one_file(first: str | None, second: str | None) -> bool:
    if first is None or second is None:
        return False
    if os.path.exists(first) and os.path.exists(second):  # a terminal or /dev/null may be shared
        return os.path.isfile(first) and os.path.samefile(first, second)
    return os.path.realpath(first) == os.path.realpath(second)
