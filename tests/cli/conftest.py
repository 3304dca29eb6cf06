import json
from dataclasses import dataclass
from pathlib import Path

import pytest

from predictor.cli.main import main

PROMPTS = ["abc abc abc ab", "héllo 你好", "one two one two one", "x"]


@dataclass
class Outcome:
    code: int
    out: str
    err: str


def write_records(records, path="in.jsonl"):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")


def read_records(path="out.jsonl"):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder, which holds an in.jsonl."""
    monkeypatch.chdir(tmp_path)
    write_records({"src": prompt, "id": index} for index, prompt in enumerate(PROMPTS))
    return tmp_path


@pytest.fixture
def command(tiny_model, folder, capfd):
    """Runs `predictor` in this process, on the tiny model. A later flag overrides an earlier one."""

    def run(*flags):
        code = main(["--model_name_or_path", str(tiny_model), "--max_length", "12", *map(str, flags)])
        return Outcome(code, *capfd.readouterr())

    return run


@pytest.fixture
def answer_file(command):
    return lambda *flags: command(
        "--data_file", "in.jsonl", "--output_file", "out.jsonl", "--seed", 1, *flags
    )
