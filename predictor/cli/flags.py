"""Turns flags and a YAML config into argument objects, for any command."""

from __future__ import annotations

import argparse
import logging
import os
import re
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from predictor.cli.console import show
from predictor.errors import PredictorError
from predictor.files.reading import read_text
from predictor.options.config_file import read_config
from predictor.options.declaration import CheckedOptions, Option, did_you_mean, options_of
from predictor.options.escapes import as_meant
from predictor.options.fastdeploy import with_speculative_config
from predictor.options.foreign_names import SHORT_FLAGS
from predictor.options.kinds import Keywords, Several, Strings, TokenBiases
from predictor.options.layering import layered
from predictor.options.text_files import MOST_MIB, SUFFIX, TextFiles

Arguments = TypeVar("Arguments", bound=CheckedOptions)

_FLAG = re.compile(r"--([A-Za-z][\w-]*)(?:=(.*))?", re.DOTALL)
# Whoever gives two of these wants both, so the later can't be taken to override the earlier.
_ONE_ONLY = ("prompt", "prompt_file", "data_file", "lora_path")
_TEXT_FILES = options_of(TextFiles)
_FREE_TEXT = ("prompt", "system_prompt")  # which may really be a file's name

logger = logging.getLogger("predictor")


@dataclass(frozen=True)
class Given:
    """The checked values that the user set, by where they were set."""

    flags: dict[str, Any]
    config: dict[str, Any]
    config_paths: tuple[str, ...]  # with the files that hold an option's value

    @property
    def values(self) -> dict[str, Any]:
        return with_speculative_config(layered(self.config, self.flags))

    def with_config(self, path: str, options: Mapping[str, Option]) -> Given:
        """As if it were one more --config."""
        values = read_config(path, options)
        read = _read_text_files(values, options)
        return Given(self.flags, layered(self.config, values), (*self.config_paths, path, *read))

    def build(self, cls: type[Arguments], **defaults: object) -> Arguments:
        """The arguments from flags, then the config, then `defaults`, then the class's own defaults."""
        options = options_of(cls)
        return cls(**{name: value for name, value in (defaults | self.values).items() if name in options})


def parse_flags(words: Sequence[str], command: str, about: str, *classes: type[CheckedOptions]) -> Given:
    """Reads the options that `classes` declare from the command line, and from its `--config`."""
    options = command_options(*classes)
    if "--help" in words or "-h" in words:
        show(_help(command, about, options))
        raise SystemExit(0)
    typed = _typed_values(words, command, options)
    paths = [str(options["config"].checked("--config", path)) for path in typed.pop("config", ())]
    flags = {name: _one_value(name, options[name], values) for name, values in typed.items()}
    given = Given(flags, {}, tuple(_read_text_files(flags, options)))
    for path in paths:
        given = given.with_config(path, options)
    return given


def command_options(*classes: type[CheckedOptions]) -> dict[str, Option]:
    options = options_of(*classes)
    return {
        **options,
        **{name: one for name, one in _TEXT_FILES.items() if name.removesuffix(SUFFIX) in options},
    }


def _read_text_files(values: dict[str, Any], options: Mapping[str, Option]) -> list[str]:
    """Replaces each such option by the one whose value its file holds, and returns the paths."""
    paths = []
    for name in [name for name in values if name in _TEXT_FILES]:
        if (held := name.removesuffix(SUFFIX)) in values:
            raise PredictorError(f"both {held} and {name} are given; leave one out")
        paths.append(path := values.pop(name))
        text = read_text(path, name, MOST_MIB).removesuffix("\n")
        values[held] = options[held].checked(f"{name} {path}", text)
    return paths


def _one_value(name: str, option: Option, typed: list[Any]) -> Any:
    """What all uses of one flag come to."""
    flag = f"--{name}"
    if name + SUFFIX in _TEXT_FILES and os.path.isfile(typed[-1]):
        complaint = f"{flag} takes the text itself; to read the file {typed[-1]}, give {flag}{SUFFIX}"
        if name not in _FREE_TEXT:
            raise PredictorError(complaint)
        logger.warning(complaint)
    if isinstance(option.kind, Several | Strings):
        return option.checked(flag, [as_meant(name, value) for value in typed])
    values: list[Any] = [option.checked(flag, as_meant(name, value)) for value in typed]
    if isinstance(option.kind, Keywords | TokenBiases):
        merged = {key: value for mapping in values for key, value in mapping.items()}
        if any(merged[key] != value for mapping in values[:-1] for key, value in mapping.items()):
            logger.warning("%s gives one key several values, and the last counts", flag)
        return option.checked(flag, merged)
    if any(value != values[-1] for value in values[:-1]):
        if name in _ONE_ONLY:
            raise PredictorError(f"{flag} is given {len(values)} times, and a run takes one; give it once")
        logger.warning("%s is given %d times, and the last counts", flag, len(values))
    return values[-1]


def _typed_values(words: Sequence[str], command: str, options: Mapping[str, Option]) -> dict[str, list[Any]]:
    """Not argparse's parser, which takes values such as `---` and `-1e-3` for flags and drops `--`."""
    values: dict[str, list[Any]] = {}
    waiting, name = deque(words), ""
    while waiting:
        word = waiting.popleft()
        if not word.startswith("-"):
            raise PredictorError(f"{word!r:.80} belongs to no flag; {_mend_for_stray_word(name, options)}")
        flag = _FLAG.fullmatch(word)
        if flag is None or (name := flag[1].replace("-", "_")) not in options:
            raise PredictorError(_unknown_flag(word, command, options))
        option, value = options[name], flag[2]
        if value is None and waiting and not _FLAG.fullmatch(waiting[0]):
            value = waiting.popleft()
        if value is None and not option.is_switch:
            raise PredictorError(f"--{name} needs a value: {option.kind.accepts}")
        values.setdefault(name, []).append(True if value is None else value)
    return values


def _mend_for_stray_word(last_flag: str, options: Mapping[str, Option]) -> str:
    if not last_flag:  # as in `vllm serve MODEL`
        example = ", as in --model_name_or_path MODEL" if "model_name_or_path" in options else ""
        return f"put its flag before it{example}"
    if isinstance(options[last_flag].kind, Several | Strings):
        return f"repeat --{last_flag} for each value, and put quotes around one that has spaces"
    return "put quotes around a value that has spaces"


def _unknown_flag(word: str, command: str, options: Mapping[str, Option]) -> str:
    flag = word.partition("=")[0]
    hint = did_you_mean(SHORT_FLAGS.get(flag, flag.lstrip("-")), options, prefix="--")
    hint = hint or f"; see `{command} --help`"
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
