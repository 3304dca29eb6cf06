"""`predictor chat`, in a pseudo-terminal."""

import io
import os
import re
import sys

import pexpect
import pytest

from predictor.cli.main import main
from tests.chat import parrot

NO_END = '{"256": -100, "258": -100, "262": -100}'
SPEED = r"\[(?:stopped: |cut: )?\d+ tokens.*?prompt (\d+) tokens, (\d+) reused"


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    model = parrot.write_family(tmp_path_factory.mktemp("chat"), "qwen3")
    verifier = f"{parrot.__file__}:Parrot"
    return [
        "chat",
        "--model_name_or_path",
        str(model),
        "--num_threads",
        "1",
        "--speculate_verify_strategy",
        verifier,
    ]


def test_a_conversation(flags, tmp_path):
    environment = os.environ | {
        "XDG_STATE_HOME": str(tmp_path),
        "TERM": "xterm",
        "PROMPT_TOOLKIT_NO_CPR": "1",
    }
    terminal = pexpect.spawn(
        sys.executable,
        ["-m", "predictor", *flags, "--logit_bias", NO_END],
        env=environment,
        encoding="utf-8",
        timeout=200,
    )

    def type_in(keys):
        terminal.expect(r"\x1b\[\?2004h")  # the prompt has begun
        terminal.send(keys)

    def turn(keys):
        type_in(keys)
        terminal.expect(SPEED)
        return terminal.before, *map(int, terminal.match.groups())

    with terminal:
        # The order's first letter is typed last, after Ctrl-A.
        shown, first, reused = turn(parrot.say("<think>Hm.</think>Hi\x1b[2J")[1:] + "\x01S\r")
        assert (reused, "\x1b[2mHm" in shown.replace("\x1b[22m\x1b[2m", ""), "Hi\\x1b[2J" in shown) == (
            0,
            True,
            True,
        )
        shown, _, reused = turn("\x1b[A\r")
        assert "Hi" in shown
        assert reused >= first
        type_in("dropped\x03")
        type_in("/claer\r")
        terminal.expect("did you mean /clear")
        type_in("/clear\r")
        # With no order, a random model goes on, and is stopped as soon as it shows something.
        type_in("one\x1b\rtwo\r")
        terminal.expect(r"\x1b\[\?2004l")
        terminal.expect(r"\ufffd")
        terminal.sendintr()
        terminal.expect(r"\[stopped: \d+ tokens.*?prompt (\d+) tokens")
        stopped = int(terminal.match[1])
        assert stopped < first
        assert turn(parrot.say("Bye") + "\r")[2] >= stopped
        type_in("\x04")
        terminal.expect(pexpect.EOF)
    history = tmp_path / "predictor/chat_history"
    assert (terminal.exitstatus, history.stat().st_mode & 0o777) == (0, 0o600)
    assert "+one\n+two\n" in history.read_text()


def test_piped_turns_outlast_the_context(flags, monkeypatch, capfd):
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"{parrot.say('a' * 20)}\n\n" * 8 + "/?\n/exit\nunread\n"))
    assert main([*flags, "--total_max_length", "400", "--prompt", parrot.say("first")]) == 0
    out, err = capfd.readouterr()
    assert out.split() == ["first", *["a" * 20] * 8]
    assert (len(re.findall(SPEED, err)), "forgets the oldest" in err, "Alt-Enter" in err) == (9, True, True)
    monkeypatch.setattr(sys, "stdin", io.StringIO("x" * 500))
    assert main([*flags, "--total_max_length", "400"]) == 1
    assert "too long" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("more", "complaint"),
    [(["--data_file", "a"], "data_file is not for"), (["--chat_template", "none"], "needs a chat template")],
)
def test_what_a_chat_cannot_use_is_refused(flags, more, complaint, capfd):
    assert main([*flags, *more]) == 1
    assert complaint in capfd.readouterr().err
