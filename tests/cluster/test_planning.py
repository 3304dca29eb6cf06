"""What is decided without a running cluster."""

import os
import random
import socket
import sys
from pathlib import Path

import pytest

from predictor import Generation, PredictorArgument, PredictorError
from predictor.cluster.placement import divide
from predictor.cluster.workers import MOST_SHARES, Pool, Reply, shares
from predictor.installation import extra_command
from predictor.ops import machine
from tests.cluster.conftest import needs_ray


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--trace", "trace.jsonl"], "trace is written by one process"),
        (["--verbose"], "verbose is written by one process"),
        (["--draft_memory", "memory"], "draft_memory is written by one process"),
        (["--reference", "/dev/stdin"], "save it to a file"),
        (["--ray_workers", 0], "--ray_workers must be an integer from 1"),
        (["--ray_address", "ray://127.0.0.1:10001"], "--ray_address must be the HOST:PORT"),
        (["--ray_address", "127.0.0.1:65536"], "--ray_address must be the HOST:PORT"),
    ],
)
def test_options_that_cannot_be_spread_are_refused(answer_file, flags, words):
    outcome = answer_file("--ray_workers", 2, *flags)
    assert (outcome.code, outcome.err.count("\n")) == (1, 1)
    assert words in outcome.err
    assert not Path("out.jsonl").exists()


def test_ray_flags_need_each_other_and_a_data_file(command, answer_file):
    assert "ray_workers spreads a data file" in command("--prompt", "hi", "--ray_workers", 2).err
    assert "ray_address needs ray_workers" in answer_file("--ray_address", "127.0.0.1:1").err


def test_a_missing_ray_is_one_line(answer_file, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray.data", None)
    before = dict(os.environ)
    outcome = answer_file("--ray_workers", 2)
    assert (outcome.code, outcome.err.count("\n")) == (1, 1)
    assert extra_command("ray") in outcome.err
    assert os.environ == before


@needs_ray
def test_an_address_where_nothing_listens_is_one_line(runs):
    with socket.socket() as own:
        own.bind(("127.0.0.1", 0))
        flags = ["--ray_workers", 1, "--ray_address", f"127.0.0.1:{own.getsockname()[1]}"]
        process = runs.start("-m", "predictor", "--data_file", "in.jsonl", *flags)
        (line,) = process.communicate()[1].splitlines()
    assert process.returncode == 1
    assert "no Ray cluster answers at 127.0.0.1" in line


AFTER_MOCKING_INIT = """
import signal, sys
from predictor.cli.main import main
from predictor.cluster import connection

def start(*_):
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(number))  # as ray.init does
    signal.raise_signal(signal.SIGTERM)

connection._start = start
{}
sys.exit(main(["--data_file", "in.jsonl", "--ray_workers", "1"]))
"""


@needs_ray
@pytest.mark.parametrize(
    ("before", "code", "words"), [("", 143, "stopped"), ("import ray", 1, "Ray was imported before")]
)
def test_sigterm_or_an_earlier_import_ends_the_start_in_one_line(runs, before, code, words):
    process = runs.start("-c", AFTER_MOCKING_INIT.format(before))
    (line,) = process.communicate()[1].splitlines()
    assert process.returncode == code
    assert words in line


def test_shares_cover_the_remaining_lines_once_and_in_order():
    draw = random.Random(0)
    for _ in range(200):
        first, count = draw.randrange(50), draw.choice([0, 1, draw.randrange(100), draw.randrange(20000)])
        parts = shares(range(first, first + count), draw.randint(1, 9), draw.choice([1, 2, 16]))
        assert [index for part in parts for index in part] == list(range(first, first + count))
        assert len(parts) <= MOST_SHARES
        assert all(parts)
    assert len(shares(range(10), 2, 64)) == 2  # a large batch leaves no worker idle


def test_a_worker_with_another_model_is_refused_before_its_answers():
    answer = Generation(finish_reason="stop")
    replies = [Reply("", {"model": name}, {index: answer}) for name, index in [("a", 1), ("a", 1), ("b", 0)]]
    generations = Pool(iter(replies), print).answers()
    assert next(generations) == (1, answer)
    with pytest.raises(PredictorError, match="the workers differ: model is 'a' on one and 'b' on another"):
        next(generations)


def test_answers_before_a_fault_are_kept_and_each_message_is_said_once(caplog):
    answer, said = Generation(finish_reason="stop"), []
    replies = [Reply("avx2", warnings=["slow"]), Reply("avx2", warnings=["slow"])]
    generations = Pool(
        iter([*replies, Reply("neon", {}, {0: answer}, fault="broken")]), said.append
    ).answers()
    assert next(generations) == (0, answer)
    with pytest.raises(PredictorError, match="broken"):
        next(generations)
    assert (said, caplog.messages) == (["avx2", "neon"], ["slow"])


@pytest.mark.parametrize(
    ("nodes", "options", "workers", "expected"),
    [
        ([{}, {"CPU": 8}, {"CPU": 8}], {}, 2, (8, 0)),
        ([{"CPU": 8}, {"CPU": 8}], {}, 3, (4, 0)),
        ([{"CPU": 8}], {"num_threads": 2}, 3, (2, 0)),
        ([{"CPU": 8, "GPU": 2}], {}, 2, (1, 1)),
        ([{"CPU": 8, "GPU": 2}], {"device": "cpu"}, 4, (2, 0)),
        ([{"CPU": 8, "GPU": 2}], {}, 3, "the cluster has 2"),
        ([{"CPU": 3}, {"CPU": 3}], {"num_threads": 2}, 3, "CPUs for 2 of the 3 workers"),
    ],
)
def test_workers_fit_the_nodes_or_are_refused(nodes, options, workers, expected):
    if isinstance(expected, str):
        with pytest.raises(PredictorError, match=expected):
            divide(nodes, PredictorArgument(**options), workers, False)
    else:
        placement = divide(nodes, PredictorArgument(**options), workers, False)
        assert (placement.cpus, placement.gpus) == expected


@pytest.mark.parametrize(("workers", "given", "threads"), [(3, None, 2), (9, None, 1), (3, 8, 8)])
def test_private_workers_divide_the_cores(monkeypatch, workers, given, threads):
    monkeypatch.setattr(machine, "usable_cores", lambda: 8)
    placement = divide([{"CPU": workers}], PredictorArgument(num_threads=given), workers, True)
    assert placement.settle().num_threads == threads
