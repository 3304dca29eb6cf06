import itertools
import json
import sys
from pathlib import Path

import pytest

from predictor.cli.main import main
from predictor.evaluation import passes, trial
from predictor.predictor import Predictor
from tests.cli.conftest import Outcome, write_records
from tests.scripted import write_reciter

NGRAM = "inference_with_reference"
RECORDS = [
    {"src": "abc abc abc ab", "task": "$\\frac$ 你好", "tgt": "abc"},
    {"src": "one two one two one", "task": "count", "seed": 4},
    {"src": "x", "tgt": ["y"]},
]
ACCEPT_ALL = """
from predictor import Drafter, Verdict, Verifier

class Sevens(Drafter):
    def propose(self, request, limit):
        return [7] * min(limit, 3)

class All(Verifier):
    def verify(self, draft, rows, request):
        return Verdict(range(len(draft)), 7)
"""


@pytest.fixture
def bench(tiny_model, folder, capfd, monkeypatch):
    monkeypatch.setattr(passes, "BANDWIDTH_BYTES", 1 << 20)
    write_records(RECORDS)

    def run(*flags):
        shared = ["--model_name_or_path", str(tiny_model), "--data_file", "in.jsonl", "--max_length", "12"]
        return Outcome(main(["bench", *shared, *map(str, flags)]), *capfd.readouterr())

    return run


@pytest.fixture
def without_matplotlib(monkeypatch):
    monkeypatch.delitem(sys.modules, "predictor.evaluation.plot", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib", None)


def saved():
    return json.loads(Path("bench.json").read_text(encoding="utf-8"))


def test_bench_reports_each_task_and_keeps_old_results(bench):
    Path("bench.json").write_text("old")
    Path("bench.png").write_text("older")
    outcome, result = bench("--methods", NGRAM, "--temperature", 0), saved()
    assert outcome.code == 0
    assert (result["format"], result["version"], result["interrupted"]) == ("predictor-bench", 1, False)
    assert [(e["task"], e["side"], e["equal_to_plain"]) for e in result["summary"][2:]] == [
        (task, side, count)
        for task, count in (("count", 1), ("other", 1), (None, 3))
        for side in ("plain", NGRAM)
    ]
    assert [entry["rows"] for entry in result["machine"]["passes"]] == [1, 2, 4, 8, 16]
    assert all(word in outcome.out for word in ("Speed-up", "3/3", "GB/s"))
    assert "Measuring the cost of a pass" in outcome.err
    assert Path("bench.png").read_bytes().startswith(b"\x89PNG")
    assert [Path(f"bench.{kind}.bak").read_text() for kind in ("json", "png")] == ["old", "older"]


def test_compare_tells_a_lossy_plug_in_from_exact(bench):
    Path("mine.py").write_text(ACCEPT_ALL)
    Path("exact.yaml").write_text(f"speculate_method: {NGRAM}\nspeculate_verify_strategy: exact")
    Path("all.yaml").write_text("speculate_method: mine.py:Sevens\nspeculate_verify_strategy: mine.py:All")
    outcome = bench("--compare", "exact.yaml", "all.yaml", "--max_length", 40, "--ignore_eos")
    overall = {entry["side"]: entry for entry in saved()["summary"] if entry["task"] is None}
    assert list(overall) == ["plain", "plain, other seed", "exact.yaml", "all.yaml"]
    assert [entry["equal_to_plain"] for entry in overall.values()] == [3, 0, 3, 0]
    assert [entry["undrawable_share"]["value"] > 0 for entry in overall.values()] == [0, 0, 0, 1]
    assert overall["exact.yaml"]["mean_logprob"] == overall["plain"]["mean_logprob"]
    assert overall["all.yaml"]["loops"] == 3
    assert "Lines whose answers loop: 1, 2, 3" in outcome.out
    assert [a["rouge_l"] is None for a in saved()["answers"] if a["side"] == "plain"] == [0, 1, 0]


@pytest.mark.usefixtures("without_matplotlib")
def test_configs_that_sample_differently_get_their_own_plain_side(bench):
    Path("a.yaml").write_text("top_k: 2")
    Path("b.yaml").write_text("temperature: 0")
    outcome = bench("--compare=a.yaml", "b.yaml")
    assert [side["baseline"] for side in saved()["sides"]] == ["plain"] * 3 + ["plain for b.yaml"] * 3
    assert (outcome.code, outcome.err.count("pip install 'matplotlib")) == (0, 1)
    assert not Path("bench.png").exists()


@pytest.mark.usefixtures("without_matplotlib")
def test_auto_is_the_default_and_copies_a_lines_reference(bench, tmp_path):
    model = write_reciter(tmp_path / "reciter", "abcdefghijklmnop")
    write_records([{"src": "a", "reference": ["bcdefghijklmnop"]}])
    flags = ["--model_name_or_path", model, "--chat_template", "none", "--speculate_draft_policy", "fixed"]
    Path("empty.yaml").write_text("")
    for more, name in (([], "auto"), (["--compare", "empty.yaml"], "empty.yaml")):
        assert bench(*flags, *more, "--draft_memory", "none").code == 0
        answer = saved()["answers"][-1]
        assert (answer["side"], answer["equals_plain"], answer["accepted"] > 5) == (name, True, True)


@pytest.mark.usefixtures("without_matplotlib")
def test_a_draft_model_reaches_only_the_methods_that_take_one(bench, tiny_model):
    flags = [
        "--draft_model_name_or_path",
        tiny_model,
        "--speculate_draft_policy",
        "fixed",
        "--temperature",
        0,
    ]
    assert bench("--methods", "draft_model", NGRAM, *flags).code == 0
    assert [bool(side["arguments"]["draft_model_name_or_path"]) for side in saved()["sides"]] == [0, 1, 0]
    assert all(answer["equals_plain"] for answer in saved()["answers"])
    assert sum(answer["accepted"] for answer in saved()["answers"] if answer["side"] == "draft_model") > 0
    assert "takes no draft_model_name_or_path" in bench("--methods", NGRAM, *flags).err


def test_sides_alternate_after_a_warm_up_of_its_own(bench, monkeypatch):
    calls, generate = [], Predictor.generate

    def recording(self, prompts, *each, **settings):
        calls.append((self, prompts[0]))
        return generate(self, prompts, *each, **settings)

    monkeypatch.setattr(Predictor, "generate", recording)
    outcome = bench("--speculate_method", NGRAM, "--output_file", "-")
    predictors = list(dict.fromkeys(predictor for predictor, _ in calls))
    assert [predictors.index(predictor) for predictor, _ in calls] == [0, 1, 2, 2, 1, 1, 2]
    assert calls[0][1] not in [record["src"] for record in RECORDS]
    assert len(json.loads(outcome.out)["answers"]) == 6


@pytest.mark.usefixtures("without_matplotlib")
def test_a_plug_in_that_raises_fails_the_run_and_its_side_is_named(bench):
    Path("broken.py").write_text(
        ACCEPT_ALL.replace("[7] * min(limit, 3)", "[7] * (1 // (request.seed != 4))")
    )
    outcome = bench("--methods", "broken.py:Sevens", "--ignore_eos")
    (failure,) = saved()["failures"]
    assert (outcome.code, failure["line"], len(saved()["answers"])) == (1, 2, 4)
    assert failure["error"].startswith("side broken.py:Sevens: drafter Sevens failed: ZeroDivisionError")


def test_a_prompt_that_fails_is_left_out_for_all(bench):
    write_records([{"src": "x" * 600}, {"src": "y"}])
    outcome = bench("--methods", NGRAM, "--batch_size", 2, "--max_length", 1)
    assert (outcome.code, [answer["line"] for answer in saved()["answers"]]) == (1, [2, 2])
    assert "1 of 2 prompts failed" in outcome.err
    assert "no prompt could be answered" in bench("--total_max_length", 4).err


@pytest.mark.parametrize(("scored", "lines"), [(2, []), (4, [1] * 3)])
def test_an_interrupted_run_keeps_the_prompts_that_all_sides_answered(bench, monkeypatch, scored, lines):
    calls, score = itertools.count(), trial.is_loop

    def interrupting(*arguments):
        if next(calls) == scored:
            raise KeyboardInterrupt
        return score(*arguments)

    monkeypatch.setattr(trial, "is_loop", interrupting)
    Path("empty.yaml").write_text("")
    outcome = bench("--compare", "empty.yaml")
    assert outcome.code == 130
    assert Path("bench.json").exists() == Path("bench.png").exists() == bool(lines)
    if lines:
        assert [answer["line"] for answer in saved()["answers"]] == lines
        assert (saved()["interrupted"], saved()["machine"], "1/1" in outcome.out) == (True, None, True)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--output_file", "in.jsonl"], "overwrite the input"),
        (["--resume"], "does not take resume"),
        (["--trace", "t.jsonl"], "does not take trace"),
        (["--draft_memory", "m"], "does not take a draft_memory"),
        (["--compare", "memory.yaml"], "does not take a draft_memory"),
        (["--reference", "seed.yaml", "--output_file", "seed.yaml"], "overwrite the input"),
        (["--methods", NGRAM, "--speculate_method", "none"], "leave one out"),
        (["--methods", NGRAM, "--compare", "seed.yaml"], "both --methods and --compare"),
        (["--compare", "missing.yaml"], "missing.yaml"),
        (["--compare", "seed.yaml", "empty.yaml"], "different seeds"),
        (["--compare", "data.yaml"], "sets output_file"),
    ],
)
def test_bad_input_gets_one_line(bench, flags, complaint):
    configs = {"seed": "seed: 5", "empty": "", "data": "output_file: x", "memory": "draft_memory: m"}
    for name, text in configs.items():
        Path(f"{name}.yaml").write_text(text)
    outcome = bench(*flags)
    assert (outcome.code, len(outcome.err.splitlines())) == (1, 1)
    assert complaint in outcome.err


def test_help_names_the_command_and_it_asks_for_prompts(capfd):
    assert main(["--help"]) == main(["bench", "--help"]) == 0
    assert "bench.json" in capfd.readouterr().out
    assert main(["bench"]) == 1
    assert "--data_file" in capfd.readouterr().err
