"""Writes files without losing what is in them."""

from __future__ import annotations

import itertools
import os
import secrets
from collections.abc import Mapping
from pathlib import Path

from predictor.errors import PredictorError


def replace_file(path: Path, content: bytes, mode: int = 0o666) -> None:
    """A kill leaves either the old file or the new one, and of two writers at once, one wins whole."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def is_partial(path: Path) -> bool:
    """Whether a killed `replace_file` left this."""
    return path.match(".*.????????.partial")


def refuse_shared_files(written: Mapping[str, str | None], read: Mapping[str, str | None]) -> None:
    """Keeps a run from writing two things to one file, or to a file that it reads.

    Both map an option's name to its path, which need not exist yet.
    """
    pairs = [*itertools.combinations(written, 2), *itertools.product(written, read)]
    paths = {**written, **read}
    for first, second in pairs:
        if is_one_file(paths[first], paths[second]):
            raise PredictorError(f"{first} and {second} are both {paths[first]}; give {first} another file")


def is_one_file(first: str | None, second: str | None) -> bool:
    if first is None or second is None:
        return False
    if os.path.exists(first) and os.path.exists(second):  # a terminal or /dev/null may be shared
        return os.path.isfile(first) and os.path.samefile(first, second)
    return os.path.realpath(first) == os.path.realpath(second)
