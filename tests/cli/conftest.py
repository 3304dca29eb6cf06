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


def with_defaults(flags, **defaults):
    """The flags as words, after each default that they don't give."""
    words = [str(flag) for flag in flags]
    missing = {f"--{name}": str(value) for name, value in defaults.items() if f"--{name}" not in words}
    return [word for pair in missing.items() for word in pair] + words


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder, which holds an in.jsonl."""
    monkeypatch.chdir(tmp_path)
    write_records({"src": prompt, "id": index} for index, prompt in enumerate(PROMPTS))
    return tmp_path


@pytest.fixture
def command(tiny_model, folder, capfd):
    """Runs `predictor` in this process, on the tiny model."""

    def run(*flags):
        code = main(with_defaults(flags, model_name_or_path=tiny_model, max_length=12))
        return Outcome(code, *capfd.readouterr())

    return run


@pytest.fixture
def answer_file(command):
    return lambda *flags: command(
        *with_defaults(flags, data_file="in.jsonl", output_file="out.jsonl", seed=1)
    )
