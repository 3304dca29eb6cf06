"""What each release stored still opens whole."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from predictor import PredictorArgument
from predictor.cli.pending import read_pending
from predictor.drafters.auto import SHARED_MEMORY
from predictor.drafters.guessing.guesser import Memory
from predictor.drafters.guessing.memory_file import MemoryFile
from predictor.evaluation.internals import tokenizer_of
from predictor.evaluation.trace_file import read_trace
from tests.promises.samples import ANSWER, BENCH, REMEMBER, TRACE, TRAIN, head_guesses, run
from tests.scripted import VOCABULARY, load

RELEASES = sorted(Path(__file__).with_name("stored").iterdir())


@pytest.fixture(autouse=True, params=RELEASES, ids=lambda p: p.name)
def in_a_copy_of_the_samples(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "samples"))


def lines(name):
    return [json.loads(line) for line in Path(name).read_bytes().splitlines()]


def keys(value, prefix=""):
    """The path of every key, however deep."""
    if isinstance(value, list):
        return {path for item in value for path in keys(item, prefix)}
    if isinstance(value, dict):
        return {prefix}.union(*(keys(item, f"{prefix}/{key}") for key, item in value.items()))
    return {prefix}


def test_a_config():
    arguments = PredictorArgument(config="config.yaml")
    assert (arguments.max_length, arguments.temperature, arguments.seed) == (12, 0.5, 7)
    assert (arguments.stop, arguments.logit_bias) == (("\n\n", "END"), {65: -1.5})
    assert arguments.kv_cache_memory == 16 << 20


def test_an_interrupted_output_resumes():
    before, pending = Path("output.jsonl").read_bytes(), [line for _, line in read_pending("output.jsonl")]
    run(f"{ANSWER} --resume")
    assert Path("output.jsonl").read_bytes().startswith(before)
    assert Path("output.jsonl").read_bytes().endswith(b"".join(pending))
    first, _, last = lines("output.jsonl")
    assert last["src"] == "one two one two"
    assert keys(first) - keys(last) == {"/tgt", "/id"}
    run(f"{ANSWER} --resume")


def test_a_resumed_run_keeps_the_defaults_of_its_release(capfd):
    Path("output.jsonl").write_bytes(Path("output.jsonl").read_bytes().splitlines(keepends=True)[0])
    record = json.loads(Path("output.jsonl.resume").read_bytes())
    model = "--model_name_or_path model --chat_template none --num_threads 1"
    run(f"{model} --data_file data.jsonl --output_file output.jsonl --resume")
    resumed = [line["token_ids"] for line in lines("output.jsonl")]
    window = "--speculate_verify_strategy topp_window --speculate_max_draft_token_num 1"
    assert ("verified by topp_window" in capfd.readouterr().err) == (record["version"] == 1)
    run(f"{ANSWER} {window if record['version'] == 1 else ''}")
    assert resumed[1] == lines("output.jsonl")[1]["token_ids"]


def test_a_trace_is_shown_and_added_to():
    stored = lines("trace.jsonl")
    run(TRACE)
    old, new = read_trace("trace.jsonl")
    assert [{key: step[key] for key in stored[0]} for step in old] == stored
    assert new[0].keys() >= stored[0].keys()
    run("trace trace.jsonl")
    assert "draft_head" in Path("trace.html").read_text(encoding="utf-8")


def test_a_head_guesses_what_it_guessed(monkeypatch):
    monkeypatch.setenv("PREDICTOR_KERNELS", "portable")  # which round as those that made the samples did
    for stored, own in zip(lines("head_guesses.json")[0], head_guesses(), strict=True):
        found = dict(own.tolist())
        for token, logprob in stored[:3]:
            assert found.get(token) == pytest.approx(logprob, abs=0.1)


@pytest.mark.parametrize("in_a_copy_of_the_samples", RELEASES[:1], indirect=True, ids=lambda p: p.name)
def test_an_interrupted_training_goes_on(capfd):
    """That release's own `train-head` was stopped after three steps. The format has not changed since."""
    run(f"{TRAIN} --output_dir unfinished_head --max_length 8 --answers 6 --steps 5")
    assert "Resuming after 7 answers and 3 steps" in capfd.readouterr().err
    assert Path("unfinished_head/draft_head.safetensors").exists()


def test_a_memory_is_read_whole_and_added_to():
    stored, memory = load_file("memory.safetensors"), Memory(**SHARED_MEMORY)
    MemoryFile("memory.safetensors", tokenizer_of(load("model")), VOCABULARY).load_into(memory)
    answers, guesses = memory.export()
    assert np.array_equal(answers, stored["answers"])
    assert sorted(record.tobytes() for record in guesses) == sorted(map(bytes, stored["guesses"]))
    assert len(guesses) > 10
    run(REMEMBER)
    assert len(load_file("memory.safetensors")["answers"]) > len(answers)


@pytest.mark.no_cover
def test_bench_results_keep_their_keys():
    stored = lines("bench.json")
    run(BENCH)
    assert keys(stored) - keys(lines("bench.json")) == set()
