"""What only a real process shows: signals, pipes, encodings and libraries' noise."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.cli.conftest import write_records

LONG_RUN = ["--max_length", "48", "--ignore_eos", "--seed", "1"]


@pytest.fixture
def start(tiny_model, folder):
    processes = []

    def start(*flags, **environment):
        command = [sys.executable, "-m", "predictor", "--model_name_or_path", str(tiny_model), *flags]
        pipe = subprocess.PIPE
        processes.append(subprocess.Popen(command, stdout=pipe, stderr=pipe, env=os.environ | environment))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()


def wait_for_more_lines(process, path, seen):
    while not path.exists() or path.read_bytes().count(b"\n") <= seen:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.002)


def test_a_run_survives_a_kill_a_termination_and_an_interrupt(start, answer_file):
    write_records({"src": f"prompt {index}"} for index in range(60))
    output, finished = Path("out.jsonl"), 0
    for stop, code in [(signal.SIGKILL, -9), (signal.SIGTERM, 143), (signal.SIGINT, 130)]:
        process = start("--data_file", "in.jsonl", "--output_file", "out.jsonl", "--resume", *LONG_RUN)
        wait_for_more_lines(process, output, finished)
        process.send_signal(stop)
        err = process.communicate()[1].decode()
        assert process.returncode == code
        assert "Traceback" not in err
        assert ("add --resume" in err) == (stop != signal.SIGKILL)
        finished = output.read_bytes().count(b"\n")
    assert 3 <= finished < 60
    assert answer_file("--resume", "--batch_size", 16, *LONG_RUN).code == 0
    answer_file("--output_file", "unbroken.jsonl", "--batch_size", 16, *LONG_RUN)
    assert output.read_bytes() == Path("unbroken.jsonl").read_bytes()


def test_a_closed_pipe_ends_the_run_quietly(start):
    process = start("--prompt", "hi", *LONG_RUN)
    process.stdout.close()
    assert len(process.stderr.readlines()) == 1  # the start-up line
    assert process.wait() == 141


def test_an_ascii_terminal_gets_escapes_and_no_noise(start, command):
    process = start("--prompt", "hi", *LONG_RUN, PYTHONIOENCODING="ascii")
    out, err = process.communicate()
    text = command("--prompt", "hi", *LONG_RUN).out
    assert not text.isascii()
    assert out.replace(b"\r", b"") == text.replace("\r", "").encode("ascii", "backslashreplace")
    assert (process.returncode, len(err.splitlines())) == (0, 2)  # the start-up line and the summary


INTERRUPTED_IMPORT = """
import sys
class Finder:
    def find_spec(self, name, *_):
        if name == sys.argv[1]:
            try:
                raise KeyboardInterrupt
            except KeyboardInterrupt:
                if name == "yaml":  # as an extension module may
                    raise RuntimeError("initialization failed")
                raise
sys.meta_path.insert(0, Finder())
from predictor.cli.main import main
sys.exit(main(["--help"]))
"""


@pytest.mark.parametrize("module", ["predictor.errors", "tqdm", "yaml"])
def test_ctrl_c_during_the_first_imports_leaves_no_traceback(module):
    result = subprocess.run(
        [sys.executable, "-c", INTERRUPTED_IMPORT, module], capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (130, "predictor: stopped\n")
