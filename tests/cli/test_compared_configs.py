"""A config of --compare is read as one of --config is, and nothing in it is passed over."""

from pathlib import Path

import pytest

from tests.cli.test_bench_sweep import bench, coin  # noqa: F401

# ruff: noqa: F811


def test_it_may_name_a_file_that_holds_a_value(bench):
    Path("a.gbnf").write_text('root ::= "aaa"\n')
    Path("own.yaml").write_text("grammar_file: a.gbnf")
    result = bench("--compare", "own.yaml").result
    assert {answer["text"] for answer in result["answers"]} == {"aaa"}
    assert "would overwrite" in bench("--compare", "own.yaml", "--output_file", "a.gbnf").err


@pytest.mark.parametrize(
    ("line", "flags", "complaint"),
    [
        ("prompt_template: b {src}", ["--compare", "own.yaml"], "own.yaml sets prompt_template"),
        ("encoding: gbk", ["--compare", "own.yaml"], "own.yaml sets encoding"),
        ("", ["--sweep", "prompt_template=a {src},b {src}"], "prompt_template can't be swept"),
    ],
)
def test_all_sides_read_the_same_prompts(bench, line, flags, complaint):
    Path("own.yaml").write_text(line)
    outcome = bench(*flags)
    assert outcome.code == 1
    assert complaint in outcome.err
