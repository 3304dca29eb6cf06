"""Turns flags and a YAML config into argument objects, for any command."""

from __future__ import annotations

import argparse
import re
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from predictor.cli.console import show
from predictor.errors import PredictorError
from predictor.options.config_file import read_config
from predictor.options.declaration import CheckedOptions, Option, did_you_mean, options_of
from predictor.options.kinds import Several, Strings

Arguments = TypeVar("Arguments", bound=CheckedOptions)

_FLAG = re.compile(r"--([A-Za-z][\w-]*)(?:=(.*))?", re.DOTALL)


@dataclass(frozen=True)
class Given:
    """The checked values that the user set, by where they were set."""

    flags: dict[str, Any]
    config: dict[str, Any]
    config_path: str | None

    @property
    def values(self) -> dict[str, Any]:
        return self.config | self.flags

    def build(self, cls: type[Arguments], **defaults: object) -> Arguments:
        """The arguments from flags, then the config, then `defaults`, then the class's own defaults."""
        options = options_of(cls)
        return cls(**{name: value for name, value in (defaults | self.values).items() if name in options})


def parse_flags(words: Sequence[str], command: str, about: str, *classes: type[CheckedOptions]) -> Given:
    """Reads the options that `classes` declare from the command line, and from its `--config`."""
    options = options_of(*classes)
    if "--help" in words or "-h" in words:
        show(_help(command, about, options))
        raise SystemExit(0)
    flags: dict[str, Any] = {
        name: options[name].checked(f"--{name}", value)
        for name, value in _typed_values(words, command, options).items()
    }
    path = flags.pop("config", None)
    return Given(flags, read_config(path, options) if path else {}, path)


def _typed_values(words: Sequence[str], command: str, options: Mapping[str, Option]) -> dict[str, Any]:
    """Not argparse's parser, which takes values such as `---` and `-1e-3` for flags and drops `--`."""
    values: dict[str, Any] = {}
    waiting = deque(words)
    while waiting:
        word = waiting.popleft()
        flag = _FLAG.fullmatch(word)
        if flag is None or (name := flag[1].replace("-", "_")) not in options:
            raise PredictorError(_complaint(word, command, options))
        option, value = options[name], flag[2]
        if value is None and waiting and not _FLAG.fullmatch(waiting[0]):
            value = waiting.popleft()
        if value is None and not option.is_switch:
            raise PredictorError(f"--{name} needs a value: {option.kind.accepts}")
        if isinstance(option.kind, Several | Strings):
            values.setdefault(name, []).append(value)
        else:
            values[name] = True if value is None else value
    return values


def _complaint(word: str, command: str, options: Mapping[str, Option]) -> str:
    if not word.startswith("-"):
        return f"{word!r:.80} belongs to no flag; put quotes around a value that has spaces"
    flag = word.partition("=")[0]
    hint = did_you_mean(flag.lstrip("-"), options, prefix="--") or f"; see `{command} --help`"
    return f"unknown flag {flag:.80}{hint}"


def _help(command: str, about: str, options: Mapping[str, Option]) -> str:
    parser = argparse.ArgumentParser(prog=command, usage="%(prog)s [--flag VALUE ...]", description=about)
    useful_first = sorted(options.values(), key=lambda option: option.effect == "none")
    titles = dict.fromkeys(option.group for option in useful_first)
    groups = {title: parser.add_argument_group(title) for title in titles}
    for name, option in options.items():
        groups[option.group].add_argument(
            f"--{name}",
            metavar="BOOL" if option.is_switch else "VALUE",
            nargs="?" if option.is_switch else None,
            help=option.description.replace("%", "%%"),
        )
    return parser.format_help()
