"""Picks the command, and turns each way that it can end into an exit code.

Next to nothing is imported before `main` is running, since Ctrl-C would end in a traceback there.
"""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence

Command = Callable[[Sequence[str]], int]


class _Commands(Mapping[str, Command]):
    """Each takes its flags and returns the exit code. Its module must import nothing heavy at the top."""

    _NAMES = ("predict", "chat", "serve", "bench", "check", "trace", "train-head")

    def __getitem__(self, name: str) -> Command:
        if name not in self._NAMES:
            raise KeyError(name)
        run: Command = importlib.import_module(f"predictor.cli.{name.replace('-', '_')}").run
        return run

    def __iter__(self) -> Iterator[str]:
        return iter(self._NAMES)

    def __len__(self) -> int:
        return len(self._NAMES)


COMMANDS = _Commands()
DEFAULT_COMMAND = "predict"

# A shell reports 128 plus the number of the signal that ended a process.
EXIT_INTERRUPTED, EXIT_BROKEN_PIPE, EXIT_TERMINATED = 130, 141, 143


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _run_in_console(sys.argv[1:] if argv is None else argv)
    except KeyboardInterrupt:  # while the console was being set up or handed back
        print("predictor: stopped", file=sys.stderr)
        return EXIT_INTERRUPTED


def _run_in_console(words: Sequence[str]) -> int:
    from predictor.cli.console import Terminated, console_session, interrupt_behind, say
    from predictor.errors import PredictorError

    with console_session():
        try:
            return _run_command(words)
        except (Exception, KeyboardInterrupt) as error:
            if isinstance(error, BrokenPipeError):
                # The reader has all that it wants. Python's last flush must not run into the pipe again.
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
                return EXIT_BROKEN_PIPE
            if interrupt := interrupt_behind(error):
                say("predictor: stopped")
                return EXIT_TERMINATED if isinstance(interrupt, Terminated) else EXIT_INTERRUPTED
            if not isinstance(error, PredictorError):
                raise
            say(f"predictor: error: {error}")
            return 1


def _run_command(words: Sequence[str]) -> int:
    from predictor.cli.console import show
    from predictor.errors import PredictorError
    from predictor.options.declaration import did_you_mean

    if list(words) == ["--version"]:
        from importlib.metadata import version

        show(f"predictor {version('predictor')}\n")
        return 0
    name, flags = DEFAULT_COMMAND, words
    if words and not words[0].startswith("-"):
        name, flags = words[0], words[1:]
    if name not in COMMANDS:
        hint = did_you_mean(name, COMMANDS) or (
            "; give a prompt with --prompt and a model with --model_name_or_path, or see `predictor --help`"
        )
        raise PredictorError(f"unknown command {name!r:.80}{hint}")
    try:
        return COMMANDS[name](flags)
    except SystemExit as exit_request:  # how --help ends a command
        if exit_request.code != 0:
            raise
        return 0
