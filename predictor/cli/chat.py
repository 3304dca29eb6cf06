"""`predictor chat`: a conversation in the terminal."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from predictor.arguments import ModelArgument, PredictorArgument, written_files
from predictor.cli.console import say
from predictor.cli.flags import parse_flags
from predictor.cli.loading import input_paths, load_predictor
from predictor.errors import PredictorError
from predictor.files.writing import open_like, refuse_shared_files
from predictor.options.declaration import CheckedOptions, Group, did_you_mean
from predictor.options.kinds import Location

REFUSED = (
    *("data_file", "prompt_template", "encoding", "output_file", "output_details", "resume", "benchmark"),
    *("tools", "continue_final_message"),
)
KEYS = (
    "Enter sends, and Alt-Enter starts a new line. Ctrl-C stops an answer. "
    "/clear starts a new conversation, and /exit or Ctrl-D leaves."
)
ABOUT = (
    f"A conversation in the terminal. {KEYS} It takes the flags of `predictor`, and --prompt is the first "
    f"message. These flags are refused: {', '.join(REFUSED)}."
)
_COMMANDS = ("/clear", "/exit", "/help")


@dataclass(kw_only=True)
class ChatArgument(CheckedOptions):
    history_file: str | None = Group("Chat", "files").option(
        None,
        Location("none or a path"),
        "Keeps what you type, for the arrow keys and Ctrl-R, or none to keep nothing. "
        "Unless given, predictor/chat_history in XDG_STATE_HOME, which only you can read.",
    )


def run(words: Sequence[str]) -> int:
    given = parse_flags(words, "predictor chat", ABOUT, ChatArgument, PredictorArgument, ModelArgument)
    if name := next((name for name in REFUSED if given.values.get(name) not in (None, False, ())), None):
        raise PredictorError(f"{name} is not for `predictor chat`; leave it out")
    arguments, files = given.build(PredictorArgument, cache_prompt=True), given.build(ModelArgument)
    history = _history_path(given.build(ChatArgument).history_file)
    refuse_shared_files(
        {**written_files(arguments), "history_file": history}, input_paths(given, arguments, files)
    )
    is_terminal = sys.stdin is not None and sys.stdin.isatty()
    typed = _typed_lines(history) if is_terminal else (line.rstrip("\r\n") for line in sys.stdin or ())

    from predictor.cli.conversation import Conversation  # not before now: this loads numpy

    conversation = Conversation(load_predictor(arguments, files))
    if is_terminal:
        say(KEYS)
    for text in filter(str.strip, chain([arguments.prompt or ""], typed)):
        if (command := text.strip()) in ("/exit", "/quit", "/bye"):
            break
        if command == "/clear":
            conversation.messages.clear()
            say("The conversation starts over.")
        elif command in ("/help", "/?"):
            say(KEYS)
        elif command.startswith("/") and command[1:].isalpha():
            say(f"{command:.40} is no command{did_you_mean(command, _COMMANDS) or '; /help lists them'}")
        else:
            try:
                conversation.answer(text)
            except PredictorError as error:
                if not is_terminal:
                    raise
                say(f"predictor: error: {error}")
    return 0


def _history_path(given: str | None) -> str | None:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return None if given == "none" else given or os.path.join(state, "predictor", "chat_history")


def _typed_lines(history: str | None) -> Iterator[str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.history import FileHistory
    from prompt_toolkit.key_binding import KeyBindings

    if history:
        try:
            os.makedirs(os.path.dirname(history) or ".", exist_ok=True)
            open_like(history, None, 0o600).close()
        except OSError as error:
            raise PredictorError(
                f"cannot write {history}: {error.strerror}; give --history_file none"
            ) from None
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    session: PromptSession[str] = PromptSession(
        "> ", history=FileHistory(history) if history else None, key_bindings=keys
    )

    def lines() -> Iterator[str]:
        while True:
            try:
                yield session.prompt()
            except KeyboardInterrupt:  # it drops the line, as in a shell
                continue
            except EOFError:
                return

    return lines()
