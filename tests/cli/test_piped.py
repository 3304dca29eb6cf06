import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from predictor.cli import piped
from tests.cli.conftest import read_records


@pytest.fixture
def prompt_with(command, monkeypatch):
    """The prompt that a command answers, given its standard input."""
    monkeypatch.setattr(piped, "PATIENCE_SECONDS", 0)

    def run(stdin, *flags):
        with open(stdin, encoding="utf-8") as file:
            monkeypatch.setattr(sys, "stdin", file)
            assert command("--output_file", "out.jsonl", *flags).code == 0
        return read_records()[0]["src"]

    return run


def pipe_of(content):
    reader, writer = os.pipe()
    os.write(writer, content)
    os.close(writer)
    return reader


def test_piped_text_follows_the_prompt_or_is_the_prompt(prompt_with):
    assert prompt_with(pipe_of(b"Oslo\n"), "--prompt", "Which city?") == "Which city?\n\nOslo"
    assert prompt_with(pipe_of("Málaga\r\n".encode("utf-16"))) == "Málaga"
    assert prompt_with(pipe_of(b""), "--prompt", "alone") == "alone"
    Path("text").write_text("one\ntwo\n")
    assert prompt_with("text") == "one\ntwo"


def test_an_input_that_is_another_readers_is_left(prompt_with):
    Path("text").write_text("one\ntwo\n")
    assert prompt_with("text", "--prompt", "a", "--reference", "text") == "a"
    descriptor = os.open("text", os.O_RDONLY)
    os.read(descriptor, 4)
    assert prompt_with(descriptor, "--prompt", "one") == "one"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells who writes to a pipe")
@pytest.mark.parametrize("open_ends", [os.pipe, lambda: [end.detach() for end in socket.socketpair()]])
def test_an_inherited_idle_input_is_not_waited_for(prompt_with, open_ends):
    reader, writer = open_ends()
    assert prompt_with(reader, "--prompt", "a") == "a"
    os.close(writer)


def test_a_slow_command_in_a_pipeline_is_waited_for(prompt_with, monkeypatch):
    read = piped.read_standard_input
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as earlier:

        def send_only_now(most_mib):
            earlier.stdin.write(b"late")
            earlier.stdin.close()
            return read(most_mib)

        monkeypatch.setattr(piped, "read_standard_input", send_only_now)
        assert prompt_with(os.dup(earlier.stdout.fileno())) == "late"
