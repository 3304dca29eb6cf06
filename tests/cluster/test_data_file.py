"""A data file on real Ray workers, against the same run in one process."""

import json
import os
import signal
from pathlib import Path

import psutil
import pytest

from predictor.cli.pending import read_pending
from tests.cli.conftest import read_records, with_defaults, write_records
from tests.cluster.conftest import needs_ray, wait_for
from tests.cluster.gate import HELD

pytestmark = [needs_ray, pytest.mark.slow]

GATED = ("--speculate_method", "gate.py:Gate")
EXTRAS = [None, 2**70, -0.0, "\ud83d", {"a": [1, "b", {}]}, [], {"": True}, "nul\0"]


@pytest.fixture
def spread(runs, tiny_model):
    def start(*flags, **environment):
        defaults = {"data_file": "in.jsonl", "output_file": "out.jsonl", "model_name_or_path": tiny_model}
        words = with_defaults(flags, **defaults, max_length=12, seed=1, num_threads=1, ray_workers=2)
        return runs.start("-m", "predictor", *words, **environment)

    return start


def write_prompts(changes):
    records = [{"src": f"prompt {index}", "extra": EXTRAS[index % len(EXTRAS)]} for index in range(24)]
    write_records(record | changes.get(index, {}) for index, record in enumerate(records))


def held_worker(process, lines):
    """The id of the worker at the gate, once all that comes before has been written."""
    (mark,) = wait_for(lambda: list(Path().glob("held-*")), process)
    wait_for(lambda: Path("out.jsonl").exists() and len(read_records()) >= lines, process)
    mark.unlink()
    return int(mark.name.removeprefix("held-"))


def messages(err):
    """Standard error without the progress bar."""
    return [
        line
        for line in err.splitlines()
        if line.strip() and "prompt/s" not in line and "s/prompt" not in line
    ]


def test_a_private_cluster_stays_on_loopback_and_outlives_a_worker(spread, runs, answer_file):
    write_prompts({12: {"seed": HELD}, 13: {"src": "long " * 200}, 15: {"reference": "prompt"}})
    process = spread(*GATED, "--batch_size", 2, "--output_details")
    worker = held_worker(process, 10)  # two of them from its unfinished share
    runs.assert_loopback_only()
    os.kill(worker, signal.SIGKILL)
    assert held_worker(process, 10) != worker
    Path("open").touch()
    out, err = process.communicate()
    runs.assert_nothing_is_left()

    alone = answer_file(*GATED, "--output_file", "alone.jsonl", "--output_details", "--num_threads", 1)
    lines, expected = read_records(), read_records("alone.jsonl")
    for line in lines + expected:
        del line["stats"]["prefill_s"], line["stats"]["decode_s"]
    assert json.dumps(lines) == json.dumps(expected)
    assert len({line["output"] for line in lines}) > 12
    assert (process.returncode, out) == (alone.code, "") == (1, "")
    heard, heard_alone = messages(err), messages(alone.err.replace("alone.jsonl", "out.jsonl"))
    assert [line.partition(" tokens in ")[0] for line in heard] == [
        line.partition(" tokens in ")[0] for line in heard_alone
    ]


def test_a_run_is_resumed_across_modes_after_a_kill_and_an_interrupt(spread, cluster, answer_file):
    write_prompts({6: {"seed": HELD}})
    assert answer_file().code == 0
    output = Path("out.jsonl")
    expected = output.read_bytes()
    output.write_bytes(b"".join(expected.splitlines(keepends=True)[:3]) + b'{"src": "pro')

    address, access = cluster
    process = spread(*GATED, "--resume", "--ray_address", address, **access)
    worker = held_worker(process, 6)
    wait_for(
        lambda: {index for index, _ in read_pending("out.jsonl")} >= {*range(7, 24)}, process
    )  # the other worker goes on
    process.kill()
    wait_for(lambda: not psutil.pid_exists(worker))

    process = spread(*GATED, "--resume", "--ray_address", address, "--ray_workers", 1, **access)
    held_worker(process, 6)
    process.send_signal(signal.SIGINT)
    err = process.communicate()[1]
    assert process.returncode == 130
    assert messages(err)[1:] == [
        "Resuming out.jsonl: 23 of 24 lines are finished",
        "Every finished answer is kept; add --resume to go on with out.jsonl",
        "predictor: stopped",
    ]
    assert answer_file("--resume").code == 0
    assert output.read_bytes() == expected


def test_a_load_error_is_one_line_and_leaves_the_output_alone(spread, cluster, answer_file):
    Path("out.jsonl").write_text("kept\n")
    address, access = cluster
    process = spread("--ray_address", address, "--ray_workers", 1, "--reference", "lost.txt", **access)
    assert process.communicate() == ("", answer_file("--reference", "lost.txt").err)
    assert process.returncode == 1
    assert Path("out.jsonl").read_text() == "kept\n"
