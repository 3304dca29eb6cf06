"""The names of the built-in drafters, policies and verifiers."""

import functools
import pkgutil
from pathlib import Path


@functools.cache
def built_in_names(folder: str) -> tuple[str, ...]:
    """Each file of that folder is a strategy, but for base.py and those that begin with an underscore.

    None is imported here, so `--help` need not wait for them.
    """
    modules = pkgutil.iter_modules([str(Path(__file__).parents[1] / folder)])
    return tuple(
        name for _, name, is_folder in modules if not (is_folder or name == "base" or name[0] == "_")
    )
