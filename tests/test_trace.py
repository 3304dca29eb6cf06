import codecs
import json
import os

import numpy as np
import pytest

from predictor import Draft, Explanation, Verdict, Verifier
from predictor.engine import trace
from predictor.errors import PredictorError
from predictor.evaluation.trace_file import LONGEST_LINE, read_trace
from tests.scripted import PROMPTS, Once, TreeOracle, answers, load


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
    assert r"draft: '\x1b' (a\x1b, margin 2.2, p " in lines[1]
    assert "'<|pad|>' (b, after node -1, p " in lines[1]
    assert lines[0].endswith("; prompt: 'x'")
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


class Witness(Verifier):
    """Keeps the whole rows of the latest draft."""

    def __init__(self, **options):
        pass

    def verify(self, draft, rows, request):
        self.rows = [(row.raw_logprobs(), row.probabilities()) for row in rows]
        return Verdict((), rows[0].drawn)

    def explain_verdict(self, draft, rows, request, verdict):
        return Explanation(reasons={1: "odd\x1b" + "!" * 500})


def test_probabilities_and_ranks_are_those_of_the_whole_row(tiny_model, tmp_path):
    draft, witness = Draft([*range(200), 7, 8], [-1] * 200 + [3, 200]), Witness()
    witness.takes_trees = True
    options = {"seed": 0, "repetition_penalty": 1.5, "trace": tmp_path / "t"}
    load(
        tiny_model, Once(draft), witness, speculate_max_draft_token_num=256, max_length=220, **options
    ).generate(["x"], ignore_eos=True)
    step = records(tmp_path / "t")[1]
    assert len(step["draft"]) == 202
    for node, (token, parent) in enumerate(zip(draft.tokens, draft.parents, strict=True)):
        raw, plain = witness.rows[parent + 1]
        rank = 1 + (raw > raw[token]).sum()
        assert step["target_ranks"][node] == (rank if rank <= 100 else None)
        assert step["target_probs"][node] == pytest.approx(np.exp(raw[token]), rel=1e-3)
        assert step["plain_probs"][node] == pytest.approx(plain[token], rel=1e-3)


def test_a_rule_gives_its_reasons(tiny_model, tmp_path, capsys):
    load(tiny_model, Once(Draft([5, 6])), Witness, seed=0, verbose=True, trace=tmp_path / "t").generate(["x"])
    assert records(tmp_path / "t")[1]["reasons"] == [None, "odd\x1b" + "!" * 96]
    assert r", odd\x1b!!" in capsys.readouterr().err


@pytest.mark.parametrize("verifier", ["exact", "topp_window", "tilt", "fly", "block"])
def test_tracing_changes_no_answer_and_no_draft(tiny_model, tmp_path, verifier):
    options = {"seed": 1, "speculate_draft_policy": "fixed", "batch_size": 2}
    plain, traced = (
        load(tiny_model, "auto", verifier, trace=path, **options).generate(PROMPTS)
        for path in (None, tmp_path / "t")
    )
    assert answers(plain) == answers(traced)
    assert [one.stats.drafted for one in plain] == [one.stats.drafted for one in traced]


def test_each_answer_names_its_own_strategy(tiny_model, tmp_path):
    predictor = load(tiny_model, "inference_with_reference", trace=tmp_path / "t", max_length=2)
    odd = {"table": np.zeros(3), "bar": float("inf")}
    for settings in [
        {},
        {"speculate_verify_window": 3},
        {"speculate_verify_strategy": "greedy"},
        {"speculate_verify_strategy": Witness, "speculate_verify_options": odd},
        {"speculate_max_draft_token_num": 0},
    ]:
        predictor.generate(["x"], **settings)
    named = [list(steps[0]["strategy"].values()) for steps in read_trace(str(tmp_path / "t"))]
    copying = ["inference_with_reference", "fixed"]
    assert named == [
        [*copying, "exact", {}],
        [*copying, "topp_window", {"speculate_verify_window": 3, "speculate_max_candidate_len": 5}],
        [*copying, "relaxed", {"relaxed_topk": 1, "relaxed_delta": 0.6}],
        [*copying, "Witness", {"table": "<ndarray>", "bar": "inf"}],
        ["none", None, None, {}],
    ]


def test_the_first_step_holds_the_prompt_and_a_long_one_loses_its_middle(tiny_model, tmp_path, monkeypatch):
    assert 12 * trace.LONGEST_PROMPT < LONGEST_LINE / 2
    monkeypatch.setattr(trace, "LONGEST_PROMPT", 8)
    load(tiny_model, trace=tmp_path / "t", max_length=2, min_length=2).generate(["né 😀", "0123456789"])
    prompts = [step.get("prompt") for step in records(tmp_path / "t")]
    assert prompts == ["né 😀", None, "0123[... left out ...]6789", None]
