"""The built-in drafters, policies, verifiers and decode strategies."""

import functools
import importlib
import pkgutil
from pathlib import Path
from typing import Any


@functools.cache
def built_in_names(folder: str) -> tuple[str, ...]:
    """Each file of that folder is a strategy, but for base.py and those that begin with an underscore.

    None is imported here, so `--help` need not wait for them.
    """
    modules = pkgutil.iter_modules([str(Path(__file__).parents[1] / folder)])
    return tuple(
        name for _, name, is_folder in modules if not (is_folder or name == "base" or name[0] == "_")
    )


def built_in_entry(folder: str, choice: object) -> Any:
    """The `ENTRY` of the strategy's file, or None if the choice is a plug-in."""
    return _import_entry(folder, choice) if choice in built_in_names(folder) else None


@functools.cache
def _import_entry(folder: str, name: str) -> Any:
    return importlib.import_module(f"predictor.{folder}.{name}").ENTRY
