"""Picks the command, and turns each way that it can end into an exit code."""

from __future__ import annotations

import importlib.metadata
import os
import sys
from collections.abc import Callable, Sequence

from predictor.cli import bench, check, predict, serve, trace, train_head
from predictor.cli.console import Terminated, console_session, say, show
from predictor.errors import PredictorError
from predictor.options.declaration import did_you_mean

# A command takes its flags and returns the exit code. Its module must import nothing heavy at the top.
COMMANDS: dict[str, Callable[[Sequence[str]], int]] = {
    "predict": predict.run,
    "serve": serve.run,
    "bench": bench.run,
    "check": check.run,
    "trace": trace.run,
    "train-head": train_head.run,
}
DEFAULT_COMMAND = "predict"

# A shell reports 128 plus the number of the signal that ended a process.
EXIT_INTERRUPTED, EXIT_BROKEN_PIPE, EXIT_TERMINATED = 130, 141, 143


def main(argv: Sequence[str] | None = None) -> int:
    with console_session():
        try:
            return _run_command(sys.argv[1:] if argv is None else argv)
        except PredictorError as error:
            say(f"predictor: error: {error}")
            return 1
        except KeyboardInterrupt as interrupt:
            say("predictor: stopped")
            return EXIT_TERMINATED if isinstance(interrupt, Terminated) else EXIT_INTERRUPTED
        except BrokenPipeError:
            # The reader has all that it wants. Python's last flush must not run into the pipe again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return EXIT_BROKEN_PIPE


def _run_command(words: Sequence[str]) -> int:
    if list(words) == ["--version"]:
        show(f"predictor {importlib.metadata.version('predictor')}\n")
        return 0
    name, flags = DEFAULT_COMMAND, words
    if words and not words[0].startswith("-"):
        name, flags = words[0], words[1:]
    if name not in COMMANDS:
        hint = did_you_mean(name, COMMANDS) or "; give a prompt with --prompt, or see `predictor --help`"
        raise PredictorError(f"unknown command {name!r:.80}{hint}")
    try:
        return COMMANDS[name](flags)
    except SystemExit as exit_request:  # how --help ends a command
        if exit_request.code != 0:
            raise
        return 0
