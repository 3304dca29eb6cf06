"""Keeps a run from writing two things to one file, or writing to a file that it reads."""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping

from predictor.errors import PredictorError


def refuse_shared_files(written: Mapping[str, str | None], read: Mapping[str, str | None]) -> None:
    """Both map an option's name to its path, which need not exist yet."""
    pairs = [*itertools.combinations(written, 2), *itertools.product(written, read)]
    paths = {**written, **read}
    for first, second in pairs:
        if _is_one_file(paths[first], paths[second]):
            raise PredictorError(f"{first} and {second} are both {paths[first]}; give {first} another file")


def _is_one_file(first: str | None, second: str | None) -> bool:
    if first is None or second is None:
        return False
    if os.path.exists(first) and os.path.exists(second):  # a terminal or /dev/null may be shared
        return os.path.isfile(first) and os.path.samefile(first, second)
    return os.path.realpath(first) == os.path.realpath(second)
