import json
import os
from pathlib import Path

import pytest

from predictor.cli.output_file import OutputFile
from predictor.ops.loading import load_ops
from tests.cli.conftest import read_records, write_records
from tests.tiny_model import write_tiny_model

OUT = Path("out.jsonl")


def test_an_existing_output_moves_to_a_new_backup_each_time(answer_file):
    OUT.write_text("precious")
    assert "Moved the existing out.jsonl to out.jsonl.bak\n" in answer_file().err
    first = OUT.read_bytes()
    answer_file("--seed", 2)
    assert Path("out.jsonl.bak").read_text() == "precious"
    assert Path("out.jsonl.bak2").read_bytes() == first != OUT.read_bytes()
    assert "4 of 4 lines are finished" in answer_file("--output_file", "out.jsonl.bak2", "--resume").err


@pytest.mark.parametrize("flags", [["--model_name_or_path", "./absent"], ["--data_file", "bad.jsonl"]])
def test_a_failed_start_leaves_the_output_alone(answer_file, folder, flags):
    Path("bad.jsonl").write_text('{"src": "a"}\n{oops')
    OUT.write_text("precious")
    outcome = answer_file(*flags)
    assert (outcome.code, outcome.err.count("\n")) == (1, 1)
    assert OUT.read_text() == "precious"
    assert list(folder.glob("out.jsonl.*")) == []


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--output_file", "./in.jsonl"], "would overwrite the input in.jsonl"),
        (["--output_file", "link.jsonl"], "would overwrite the input in.jsonl"),
        (["--output_file", "c.yaml", "--config", "c.yaml"], "would overwrite the input c.yaml"),
        (["--output_file", "."], "is a folder"),
        (["--output_file", "in.jsonl/out.jsonl"], "cannot write in.jsonl/out.jsonl"),
        (["--output_file", "-", "--resume"], "not a file"),
    ],
)
def test_a_bad_place_is_found_before_the_model_loads(answer_file, flags, complaint):
    Path("link.jsonl").symlink_to("in.jsonl")
    Path("c.yaml").touch()
    outcome = answer_file("--model_name_or_path", "./absent", *flags)
    assert outcome.code == 1
    assert complaint in outcome.err


def test_missing_folders_are_made(answer_file):
    answer_file("--output_file", "new/deep/out.jsonl")
    assert len(read_records("new/deep/out.jsonl")) == 4


def test_a_link_goes_on_pointing_at_the_output(answer_file):
    Path("real.jsonl").write_text("precious")
    OUT.symlink_to("real.jsonl")
    answer_file()
    assert OUT.is_symlink()
    assert len(read_records("real.jsonl")) == 4
    assert Path("real.jsonl.bak").read_text() == "precious"


def test_lines_can_go_to_standard_output(answer_file, folder):
    outcome = answer_file("--output_file", "-")
    assert [json.loads(line)["id"] for line in outcome.out.splitlines()] == [0, 1, 2, 3]
    assert [path.name for path in folder.iterdir()] == ["in.jsonl"]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_gets_one_line(answer_file):
    outcome = answer_file("--output_file", "/dev/full")
    assert outcome.code == 1
    assert "cannot write /dev/full: No space left" in outcome.err.splitlines()[-1]


def test_a_second_run_on_the_same_output_is_refused(answer_file):
    running = OutputFile("out.jsonl", [], resume=False)
    with running.opened(None, []):
        running.write(b"{}\n")
        assert "another run is writing out.jsonl" in answer_file().err
    assert OUT.read_text() == "{}\n"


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
        ("--chat_template none", "chat_template was"),
        ("--speculate_method inference_with_reference", "speculate_"),
    ],
)
def test_a_changed_setting_is_named(refusal, flags, named):
    assert named in refusal(*flags.split())


def test_a_changed_model_is_named(refusal, folder):
    assert "model was" in refusal("--model_name_or_path", write_tiny_model(folder / "other", seed=9))


def test_a_changed_input_is_named(refusal):
    write_records([*read_records("in.jsonl")[:3], {"src": "another"}])
    assert "data file has changed" in refusal()


def test_an_edited_output_is_not_continued(refusal):
    write_records(read_records()[1:], OUT)
    assert "line 1 does not answer" in refusal()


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
        monkeypatch.setattr("predictor.models.weights.check_memory", lambda *arguments: None)
        outcome = answer_file("--resume")
        assert outcome.code == 0
        assert f"context {context} (limited" in outcome.err


def test_a_missing_or_foreign_record_is_refused(refusal):
    record = Path("out.jsonl.resume")
    record.write_text('{"format": "predictor-resume", "version": 2}')
    assert "another version" in refusal()
    record.write_text("[")
    assert "is damaged" in refusal()
    record.unlink()
    assert "cannot be read" in refusal()
