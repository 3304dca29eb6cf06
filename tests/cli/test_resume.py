import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from predictor.checkpoints import fingerprint
from predictor.cli import pending
from predictor.cli.main import main
from predictor.engine.pipeline import Pipeline
from predictor.ops.loading import load_ops
from tests.cli.conftest import read_records, write_records
from tests.gguf_model import write_gguf
from tests.scripted import write_markov_model
from tests.tiny_model import write_tiny_model

OUT, RECORD = Path("out.jsonl"), Path("out.jsonl.resume")


@pytest.mark.parametrize(
    ("whole", "tail"), [(0, b'{"src'), (1, b""), (2, b'{"src": "\xe4\xbd'), (3, b"\0\0\n"), (4, b"")]
)
def test_resuming_gives_the_bytes_of_an_unbroken_run(answer_file, whole, tail):
    answer_file()
    unbroken = OUT.read_bytes()
    OUT.write_bytes(b"".join(unbroken.splitlines(keepends=True)[:whole]) + tail)
    Path("in.jsonl").write_text(json.dumps(read_records("in.jsonl"), indent=2), encoding="utf-16")
    outcome = answer_file("--resume", "--batch_size", 2, "--num_threads", 1, "--prefill_chunk_size", 5)
    assert outcome.code == 0
    assert f"{whole} of 4 lines are finished" in outcome.err
    assert OUT.read_bytes() == unbroken


def test_resuming_nothing_starts_from_the_top(answer_file):
    assert answer_file("--resume").code == 0
    assert len(read_records()) == 4


@pytest.fixture
def refusal(answer_file):
    """Leaves half of a run. Calling it expects a resume to be refused, with the file as it was."""
    answer_file()
    write_records(read_records()[:2], OUT)

    def resume(*flags):
        before = OUT.read_bytes()
        outcome = answer_file("--resume", *flags)
        assert outcome.code == 1
        assert OUT.read_bytes() == before
        return outcome.err.splitlines()[-1]

    return resume


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--seed 2", "seed was 1 and is now 2"),
        ("--top_p 0.5", "top_p was 0.7 and is now 0.5"),
        ("--stop x", "stop was [] and is now ['x']"),
        ("--output_details", "output_details was False"),
        ("--benchmark", "ignore_eos was False"),
        ("--dtype bfloat16", "dtype was"),
        ("--chat_template none", "the chat_template changed"),
        ("--speculate_verify_strategy top1", "speculate_"),
    ],
)
def test_a_changed_setting_is_named(refusal, flags, named):
    assert named in refusal(*flags.split())


def test_a_changed_model_is_named(refusal, folder):
    assert "the model changed" in refusal("--model_name_or_path", write_tiny_model(folder / "other", seed=9))


def test_another_data_file_is_refused(refusal):
    write_records([{"src": "another"}])
    assert "it answers none of the data file's prompts" in refusal()


def test_a_damaged_output_is_not_continued(refusal):
    OUT.write_bytes(b"oops\n" + OUT.read_bytes())
    assert "line 1 is not an answer" in refusal()


def test_a_setting_that_an_older_record_lacks_had_its_default(refusal, answer_file):
    path = Path("out.jsonl.resume")
    record = json.loads(path.read_text())
    for name in ("min_p", "stop", "logit_bias", "temperature_last", "quant_type"):
        del record["identity"][name]
    path.write_text(json.dumps(record), encoding="utf-8-sig")
    assert "min_p was 0.0 and is now 0.1" in refusal("--min_p", 0.1)
    assert "2 of 4 lines are finished" in answer_file("--resume").err


def test_a_run_resumes_though_free_memory_gives_it_another_context(answer_file, monkeypatch):
    for free, context in [(1 << 17, 128), (1 << 18, 256)]:
        monkeypatch.setattr(type(load_ops(1)), "free_memory", lambda self, free=free: free)
        monkeypatch.setattr("predictor.model_loader.weights.check_memory", lambda *arguments: None)
        outcome = answer_file("--resume")
        assert outcome.code == 0
        assert f"context {context} (limited" in outcome.err


def test_a_missing_or_foreign_record_is_refused(refusal):
    record = Path("out.jsonl.resume")
    record.write_text('{"format": "predictor-resume", "version": 3}')
    assert "another version" in refusal()
    record.write_text("[")
    assert "is damaged" in refusal()
    record.unlink()
    assert "cannot be read" in refusal()


@pytest.fixture
def asked(monkeypatch):
    """The prompts that reach the engine."""
    prompts, job_from_text = [], Pipeline.job_from_text

    def record(self, prompt, *others, **keywords):
        prompts.append(prompt)
        return job_from_text(self, prompt, *others, **keywords)

    monkeypatch.setattr(Pipeline, "job_from_text", record)
    return prompts


@pytest.fixture
def answer_stories(answer_file, folder):
    """After "s" the model goes on for ever, after "n" its logits are NaN, and after "x" it ends at once."""
    model = write_markov_model(folder / "model", {"s": {"s": 1}, "x": {"y": 1}, "y": {"!": 1}})
    weights = load_file(model / "model.safetensors")
    weights["model.embed_tokens.weight"][ord("n")] = np.nan
    save_file(weights, model / "model.safetensors", metadata={"format": "pt"})
    flags = ["--model_name_or_path", model, "--chat_template", "none", "--stop", "!", "--batch_size", 2]
    return lambda *more: answer_file(*flags, "--speculate_method", "none", "--max_length", 60, *more)


def test_a_line_of_nans_fails_alone_and_can_be_mended(answer_stories, asked):
    write_records({"src": src} for src in ("1x", "n", "2x", "s"))
    outcome = answer_stories()
    assert (outcome.code, "warning: line 2: " in outcome.err) == (1, True)
    assert [line.get("finish_reason") for line in read_records()] == [None, "error", None, "length"]
    write_records({"src": src} for src in ("1x", "3x", "2x", "s", "4x"))
    asked.clear()
    assert answer_stories("--resume").code == 0
    assert asked == ["3x", "4x"]
    assert [line["output"][:2] for line in read_records()] == ["y", "y", "y", "ss", "y"]
    assert sorted(path.name for path in Path().glob("out.*")) == [OUT.name, RECORD.name]


@pytest.mark.parametrize("is_killed", [False, True])
def test_no_answer_behind_a_slow_line_is_computed_again(answer_stories, asked, monkeypatch, is_killed):
    prompts = ["s", *(f"{number}x" for number in range(12))]
    write_records({"src": prompt} for prompt in prompts)
    put = pending.InOrder.put

    def put_until_stopped(self, index, line):
        put(self, index, line)
        if index == 8:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(pending.InOrder, "put", put_until_stopped)
        if is_killed:
            patch.setattr(pending.InOrder, "close", pending.InOrder._close_file)
        assert answer_stories().code == 130
    assert OUT.read_bytes() == b""
    with open("out.jsonl.pending", "ab") as file:
        file.write(b'9 {"src": "8x", "out' * is_killed)
    asked.clear()
    assert "8 of 13 lines are finished" in answer_stories("--resume").err
    assert asked == ["s", *prompts[9:]]
    answer_stories("--output_file", "unbroken.jsonl")
    assert OUT.read_bytes() == Path("unbroken.jsonl").read_bytes()
    assert not Path("out.jsonl.pending").exists()


def test_a_line_that_was_pending_and_then_written_answers_one_prompt_only(answer_file, asked):
    write_records([{"src": "same"}] * 4)
    answer_file()
    unbroken = OUT.read_bytes()
    lines = unbroken.splitlines(keepends=True)
    OUT.write_bytes(b"".join(lines[:2]))
    pending.write_pending(str(OUT), [(1, lines[1]), (3, lines[3])])
    asked.clear()
    answer_file("--resume")
    assert (len(asked), OUT.read_bytes()) == (1, unbroken)


def test_written_lines_leave_the_pending_file(folder, monkeypatch):
    monkeypatch.setattr(pending, "_SPARE_ENTRIES", 2)
    with OUT.open("ab", buffering=0) as file:
        lines = pending.InOrder(file, str(OUT), 0, {})
        for index in [99, *(number ^ 1 for number in range(40))]:
            lines.put(index, b"%d\n" % index)
        lines.close()
    assert OUT.read_text().split() == [str(number) for number in range(40)]
    entries = list(pending.read_pending(str(OUT)))
    assert (99, b"99\n") in entries
    assert len(entries) <= 4


def test_answers_follow_their_prompts_through_an_edit_of_either_file(answer_file, asked):
    answer_file()
    first, second, third, fourth = read_records()
    write_records([first | {"label": "good"}, second, third, fourth], OUT)
    a, _, c, d = read_records("in.jsonl")
    write_records([{"src": "new"}, d | {"id": 9}, a, c | {"seed": 5}])
    asked.clear()
    assert "Moved 2 answer(s) whose prompts are gone to out.jsonl.bak" in answer_file("--resume").err
    assert asked == ["new", c["src"]]
    assert read_records()[1:3] == [fourth | {"id": 9}, first | {"label": "good"}]
    assert read_records("out.jsonl.bak") == [second, third]


def test_what_is_not_given_comes_from_the_record(answer_file):
    flags = "--temperature 2 --stop x --chat_template none --dtype bfloat16 --total_max_length 20 --top_k 9"
    answer_file(
        *flags.split(), "--speculate_method", "inference_with_reference", "--speculate_verify_window", 1
    )
    unbroken = OUT.read_bytes()
    OUT.write_bytes(unbroken.splitlines(keepends=True)[0])
    assert main(["--data_file", "in.jsonl", "--output_file", str(OUT), "--resume"]) == 0
    assert OUT.read_bytes() == unbroken


def test_a_record_names_no_code_to_run(refusal):
    record = json.loads(RECORD.read_text())
    record["identity"]["speculate_verify_strategy"] = "evil.py:Verifier"
    RECORD.write_text(json.dumps(record))
    assert "give it as --speculate_verify_strategy" in refusal()


@pytest.mark.parametrize("role", ["model", "gguf", "draft"])
def test_a_change_to_any_byte_of_the_weights_is_refused(answer_file, folder, monkeypatch, role):
    monkeypatch.setattr(fingerprint, "_WHOLE_BELOW", 0)  # as for a model of real size
    monkeypatch.setattr(fingerprint, "_SAMPLE_BYTES", 4)
    model = write_tiny_model(folder / "model")
    path = model / "model.safetensors"
    row = load_file(path)["model.embed_tokens.weight"][70].tobytes()
    if role == "gguf":
        model = path = write_gguf(folder / "model.gguf", model)
    flags = ["--model_name_or_path", model]
    if role == "draft":
        flags = ["--draft_model_name_or_path", model, "--speculate_verify_strategy", "top1"]
    assert answer_file(*flags).code == 0
    path.write_bytes(path.read_bytes().replace(row, bytes(len(row))))
    outcome = answer_file(*flags, "--resume")
    assert outcome.code == 1
    assert ("the draft model changed" if role == "draft" else "the model's weights changed") in outcome.err
