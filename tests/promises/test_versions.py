import json
from pathlib import Path

import pytest
from safetensors import safe_open

from predictor.cli import bench, resume
from predictor.drafters.guessing import memory_file
from predictor.drafters.head import file as head_file
from predictor.engine import trace
from predictor.training import workspace

FORMATS = {
    "bench.json": bench,
    "head/draft_head.json": head_file,
    "memory.safetensors": memory_file,
    "output.jsonl.resume": resume,
    "trace.jsonl": trace,
    "unfinished_head/training/run.json": workspace,
}


def version_of(path):
    if path.suffix == ".safetensors":
        with safe_open(path, "numpy") as file:
            return int(file.metadata()["version"])
    return json.JSONDecoder().raw_decode(path.read_text(encoding="utf-8"))[0]["version"]


@pytest.mark.parametrize("name", FORMATS)
def test_each_version_of_a_format_has_a_stored_sample(name):
    samples = Path(__file__).parent.glob(f"stored/*/{name}")
    assert set(map(version_of, samples)) == set(range(1, FORMATS[name].VERSION + 1))
