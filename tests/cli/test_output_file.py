import io
import json
import os
import sys
import tracemalloc
from pathlib import Path

import pytest

from predictor import Generation
from predictor.cli.output_file import OutputFile
from predictor.cli.output_lines import output_line
from predictor.data.reading import read_data_file
from predictor.files.writing import replace_file
from tests.cli.conftest import read_records, write_records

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
        (["--data_file", "out.jsonl.pending"], "would overwrite the input out.jsonl.pending"),
        (["--reference", "-", "--output_file", "./-"], "would overwrite the input -"),
        (["--trace", "out.jsonl.resume"], "trace and output_file's resume record are both"),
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
    running = OutputFile("out.jsonl", {}, resume=False)
    with running.opened(None, []):
        running.write(b"{}\n")
        assert "another run is writing out.jsonl" in answer_file().err
    assert OUT.read_text() == "{}\n"


def test_standard_input_can_go_to_standard_output(command, folder, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path("in.jsonl").read_bytes())))
    outcome = command("--data_file", "-", "--output_file", "-")
    assert [json.loads(line)["id"] for line in outcome.out.splitlines()] == [0, 1, 2, 3]
    assert [path.name for path in folder.iterdir()] == ["in.jsonl"]


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_rewritten_output_keeps_its_mode(answer_file, folder, mode):
    OUT.write_text("private")
    OUT.chmod(mode)
    answer_file()
    write_records([{"src": "new"}, *read_records("in.jsonl")[1:]])
    answer_file("--resume")
    modes = {path.name: path.stat().st_mode & 0o777 for path in folder.glob("out.*")}
    assert modes == {f"out.jsonl{end}": mode for end in ("", ".resume", ".bak", ".bak2")}


def test_a_replaced_file_keeps_its_mode(folder):
    replace_file(OUT, b"a", mode=0o600)
    assert OUT.stat().st_mode & 0o777 == 0o600
    OUT.chmod(0o640)
    replace_file(OUT, b"b")
    assert (OUT.read_bytes(), OUT.stat().st_mode & 0o777) == (b"b", 0o640)


def test_values_come_back_as_written(answer_file):
    values = f'"id": 12345678901234567890.5, "x": [1.10, 1E5, -0, 1e999, {{"y": {"9" * 5000}}}], "z": 0.1'
    Path("in.jsonl").write_text(f'{{"src": "a", {values}}}')
    answer_file()
    written = OUT.read_text(encoding="utf-8")
    assert written.startswith(f'{{"src": "a", {values}, "output": ')
    assert "1 of 1 lines" in answer_file("--resume").err
    assert OUT.read_text(encoding="utf-8") == written


DETAILS = {"token_ids": [], "logprobs": [], "stats": {}}


@pytest.mark.parametrize(
    ("own", "kept"),
    [
        ({"output": "gold"}, {"input_output": "gold"}),
        ({"output": 1, "input_output": 2}, {"input_input_output": 1, "input_output": 2}),
        ({"error": "mine", "stats": 1}, {"error": "mine", "stats": 1}),
        ({"output": "", "error": "Traceback"}, {"input_output": "", "input_error": "Traceback"}),
        ({"output": "a", "finish_reason": "length"}, {"input_output": "a", "input_finish_reason": "length"}),
        (
            {"output": "a"} | DETAILS,
            {f"input_{key}": value for key, value in ({"output": "a"} | DETAILS).items()},
        ),
        ({"output": "", "error": "too long; shorten it"}, {}),
        ({"output": "", "error": "x", "finish_reason": "error"} | DETAILS, {}),
    ],
)
def test_no_value_of_the_users_is_replaced_and_none_of_ours_goes_stale(own, kept):
    line = output_line({"src": "q"} | own, Generation(text="new", finish_reason="stop"), details=False)
    assert json.loads(line) == {"src": "q", **kept, "output": "new"}


def test_a_failed_output_can_be_fed_back(answer_file):
    write_records([{"src": "b" * 600, "error": "mine"}])
    assert answer_file("--output_details").code == 1
    assert answer_file("--data_file", OUT, "--output_file", "again.jsonl", "--src_length", 64).code == 0
    (line,) = read_records("again.jsonl")
    assert line.keys() - {"finish_reason"} == {"src", "input_error", "output"}
    assert line["input_error"] == "mine"


def test_a_long_line_is_held_a_few_times_at_most(folder):
    size = 4 << 20
    write_records([{"src": [{"role": "user", "content": "a" * size}, {"role": "user", "content": "🙂"}]}])
    tracemalloc.start()
    try:
        (example,) = read_data_file("in.jsonl")
        output_line(example.record, Generation(finish_reason="stop"), details=False)
        assert tracemalloc.get_traced_memory()[1] < 3 * size
    finally:
        tracemalloc.stop()
