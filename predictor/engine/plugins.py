"""Finds a user's own strategy class and makes an instance of it."""

import difflib
import importlib
import importlib.metadata
import importlib.util
import inspect
import sys
from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from predictor.errors import PredictorError
from predictor.options.built_in import built_in_names
from predictor.options.declaration import did_you_mean


class blame:
    """A reusable context that reports a fault in a user's code in one line, with where it was raised."""

    def __init__(self, what: str, mend: str) -> None:
        self._what = what
        self._mend = mend

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, PredictorError):
            raise PredictorError(f"{self._what}: {describe_fault(error)}; {self._mend}") from error


def describe_fault(error: Exception) -> str:
    text = f"{type(error).__name__}: {' '.join(str(error).split())}"
    frames = inspect.getinnerframes(error.__traceback__, context=0) if error.__traceback__ else []
    ours = str(Path(__file__).parents[1])
    theirs = [
        f for f in frames if not f.filename.startswith((ours, "<", str(Path(importlib.__file__).parent)))
    ]
    return f"{text} ({Path(theirs[-1].filename).name}, line {theirs[-1].lineno})" if theirs else text


def _import_file(path: Path) -> ModuleType:
    name = f"_predictor_plugin_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)  # dataclasses look it up there
    spec.loader.exec_module(module)
    return module


def _import_module(name: str) -> ModuleType:
    """Also finds a module in the current folder, as `python -m predictor` would."""
    folder = str(Path.cwd())
    if folder in sys.path:
        return importlib.import_module(name)
    sys.path.append(folder)
    try:
        return importlib.import_module(name)
    finally:
        sys.path.remove(folder)  # the module may have added entries after it


def _find(name: str, flag: str, folder: str) -> Any:
    source, colon, attribute = name.rpartition(":")
    with blame(f"{flag} {name} could not be loaded", "check the name and the code behind it"):
        if colon:
            is_file = source.endswith(".py")
            module = _import_file(Path(source).expanduser()) if is_file else _import_module(source)
            if not hasattr(module, first := attribute.partition(".")[0]):
                hint = did_you_mean(first, vars(module)) or "; give the name of one that it defines"
                raise PredictorError(f"{flag} {name} could not be loaded: {source} has no {first!r}{hint}")
            return reduce(getattr, attribute.split("."), module)
        installed = importlib.metadata.entry_points(group=f"predictor.{folder}")
        if name in installed.names:
            return installed[name].load()
    known = [*built_in_names(folder), *sorted(installed.names)]
    guess = "".join(f"did you mean {match}? " for match in difflib.get_close_matches(name, known, 1))
    raise PredictorError(
        f"unknown {flag} {name!r}; {guess}use {', '.join(known)}, module:Class or file.py:Class"
    )


def load_plugin(choice: object, base: Any, flag: str, folder: str, options: Mapping[str, Any]) -> Any:
    """`choice` is an instance, a class, `module:Class`, `file.py:Class` or an entry point's name."""
    found = _find(choice, flag, folder) if isinstance(choice, str) else choice
    name = getattr(found, "__name__", type(found).__name__)
    if isinstance(found, base):
        if options:
            raise PredictorError(f"{name} is already constructed, so it can't take options; give its class")
        return found
    if not (isinstance(found, type) and issubclass(found, base)):
        raise PredictorError(f"{flag} {name} is not a {base.__name__}; subclass predictor.{base.__name__}")
    with blame(f"{name} could not be constructed", "check its options and its code"):
        return found(**options)
