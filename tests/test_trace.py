import codecs
import json
import os

import pytest

from predictor import Draft
from predictor.errors import PredictorError
from tests.scripted import PROMPTS, Once, TreeOracle, load


def records(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8-sig").splitlines()]


def test_a_trace_accounts_for_every_token_of_a_batch(tiny_model, tmp_path):
    plain = load(tiny_model, temperature=0).generate(PROMPTS)
    drafter = TreeOracle(PROMPTS, plain, right=2)
    results = load(tiny_model, drafter, temperature=0, batch_size=3, trace=tmp_path / "t").generate(PROMPTS)
    for index, result in enumerate(results):
        steps, tokens = [step for step in records(tmp_path / "t") if step["request"] == index], []
        for number, step in enumerate(steps):
            assert (step["step"], step["position"]) == (number, len(tokens))
            assert 0 <= step["drafting_s"] <= step["step_s"] <= step["time_s"]
            tokens += [step["draft"][node] for node in step["path"]]
            tokens += [step["closing_token"]] * (step["closing_token"] is not None)
        assert tokens == result.token_ids
        assert "".join(step["accepted_text"] + step["closing_text"] for step in steps) == result.text
        assert sum(step["accepted"] for step in steps) == result.stats.accepted > 0
        assert [step["finish_reason"] for step in steps[-2:]] == [None, result.finish_reason]


def test_verbose_lines_show_sources_and_margins_as_inert_text(tiny_model, tmp_path, capsys):
    draft = Draft([27, 259], [-1, -1], margins=[2.25, float("inf")], sources=["a\x1b", "b"])
    (result,) = load(tiny_model, Once(draft), seed=0, verbose=True, trace=tmp_path / "t").generate(["x"])
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == result.stats.steps
    assert lines[1].endswith(r"draft: '\x1b' (a\x1b, margin 2.2) '<|pad|>' (b, after node -1)")
    assert records(tmp_path / "t")[1]["margins"] == [2.25, None]


def test_a_run_goes_on_below_a_torn_line_and_tells_its_answers_apart(tiny_model, tmp_path):
    path = tmp_path / "t"
    load(tiny_model, trace=path, max_length=1).generate(["x"])
    torn = codecs.BOM_UTF8 + path.read_bytes()[:-9]
    path.write_bytes(torn)
    predictor = load(tiny_model, trace=path, max_length=1)
    predictor.generate(["x"])
    predictor.generate(["x"])
    first, *rest = path.read_bytes().splitlines()
    assert first == torn
    assert [(step["request"], step["answer"]) for step in map(json.loads, rest)] == [(0, 0), (0, 1)]


def test_a_path_that_cannot_take_a_trace_is_refused(tiny_model, tmp_path):
    (tmp_path / "notes").write_text("mine")
    for path, complaint in {
        tmp_path / "notes": "not a trace",
        tmp_path: "cannot write",
        "-": "name a",
    }.items():
        with pytest.raises(PredictorError, match=complaint):
            load(tiny_model, trace=path)
    assert (tmp_path / "notes").read_text() == "mine"


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a full device")
def test_a_full_disk_costs_the_trace_and_not_the_answers(tiny_model, caplog):
    expected = load(tiny_model, seed=0).predict(["x", "y"])
    assert load(tiny_model, seed=0, trace="/dev/full").predict(["x", "y"]) == expected
    assert caplog.text.count("the trace ends here: No space left") == 1
