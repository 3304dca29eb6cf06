import io
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from predictor import ModelArgument, PredictorArgument, create_predictor
from predictor.cli.console import show
from predictor.cli.example import EXAMPLE_PROMPT
from predictor.cli.summary import unasked_cut
from tests.cli.conftest import PROMPTS, read_records, write_records
from tests.tiny_model import write_tiny_model

CONFIGS = Path(__file__).parents[2] / "configs"


@pytest.fixture(scope="module")
def api(tiny_model):
    arguments = PredictorArgument(model_name_or_path=tiny_model, max_length=12, seed=1)
    return create_predictor(arguments, ModelArgument())


def test_an_output_line_is_the_input_line_plus_the_apis_answer(answer_file, api):
    outcome = answer_file("--batch_size", 3)
    assert (outcome.code, outcome.out) == (0, "")
    assert read_records() == [
        record
        | {"output": result.text}
        | ({"finish_reason": "length"} if result.finish_reason == "length" else {})
        for record, result in zip(read_records("in.jsonl"), api.generate(PROMPTS), strict=True)
    ]
    assert "你好" in Path("out.jsonl").read_text(encoding="utf-8")
    assert "4/4" in outcome.err


def test_details_and_the_summary_agree(answer_file):
    outcome = answer_file("--output_details", "--config", CONFIGS / "top1.yaml", "--max_length", 60)
    lines = read_records()
    assert list(lines[0]) == ["src", "id", "output", "token_ids", "logprobs", "finish_reason", "stats"]
    assert set(lines[0]["stats"]) == {
        "prompt_tokens",
        "steps",
        "drafted",
        "accepted",
        "prefill_s",
        "decode_s",
    }
    tokens = sum(len(line["token_ids"]) for line in lines)
    steps, drafted, accepted = (
        sum(line["stats"][key] for line in lines) for key in ("steps", "drafted", "accepted")
    )
    at_limit = sum(line["finish_reason"] == "length" for line in lines)
    summary = outcome.err.splitlines()[-1]
    assert summary.startswith(f"4 answers, {tokens} tokens in ")
    assert f"{tokens / steps:.2f} tokens a step, {accepted / drafted:.0%} of {drafted} draft" in summary
    assert f"0 prompts cut, {at_limit} answer" in summary


def test_a_lines_own_seed_decides_its_answer(answer_file):
    write_records([{"src": "a", "seed": 5}, {"src": "a"}, {"src": "a", "seed": 5}, {"src": "a"}])
    answer_file()
    answers = [line["output"] for line in read_records()]
    assert answers[0] == answers[2]
    assert len(set(answers)) == 3


def test_the_last_target_changes_nothing_and_an_earlier_one_does(answer_file):
    targets = [["a1", "x"], ["a1", "y"], ["something else", "x"]]
    write_records({"src": ["q1", "q2"], "tgt": tgt, "seed": 0} for tgt in targets)
    answer_file("--output_details")
    first, second, third = (line["logprobs"] for line in read_records())
    assert first == second != third


def test_awkward_values_still_give_lines_that_parse(answer_file):
    Path("in.jsonl").write_text('{"src": "a\\u2028b", "x": NaN, "y": "\\ud83d"}')
    answer_file()
    (line,) = read_records()
    assert (line["src"], line["x"], line["y"]) == ("a\u2028b", None, "\ud83d")


def test_a_prompt_too_long_fails_alone_also_after_a_resume(answer_file):
    write_records([{"src": "a"}, {"src": "b" * 600}, {"src": "c"}])
    outcome = answer_file()
    assert outcome.code == 1
    assert ["error" in line for line in read_records()] == [False, True, False]
    assert "warning: line 2: " in outcome.err
    assert "1 of 3 prompts failed" in outcome.err.splitlines()[-1]
    assert answer_file("--resume").code == 1


def test_an_answer_cut_by_the_context_gets_one_warning(answer_file, command):
    full = ["--chat_template", "none", "--min_length", 99, "--max_length", 99, "--total_max_length", 24]
    outcome = answer_file(*full)
    assert outcome.err.count("warning: ") == 1
    assert "line 1: the answer was cut at 10 tokens, where the context ends" in outcome.err
    assert "warning: the answer was cut at 23 tokens" in command("--prompt", "a", *full).err
    assert "warning" not in command("--prompt", "a", *full, "--ignore_eos").err


def test_only_the_default_length_limit_gets_a_warning():
    answer = SimpleNamespace(finish_reason="length", token_ids=[0] * 8192)
    assert "cut at 8192 tokens, the default; raise --max_length" in unasked_cut(answer, PredictorArgument())
    assert unasked_cut(answer, PredictorArgument(max_length=8192)) is None


def test_src_length_cuts_with_a_warning(answer_file, command):
    write_records([{"src": "a"}, {"src": "b" * 600}, {"src": "c" * 600}])
    outcome = answer_file("--src_length", 64)
    assert outcome.code == 0
    assert outcome.err.count("warning: ") == 1
    assert "warning: line 2: " in outcome.err
    assert "2 prompts cut" in outcome.err
    assert command("--prompt", "b" * 600, "--src_length", 64).err.count("warning: ") == 1


def test_a_prompt_streams_to_standard_output(command, api, folder):
    outcome = command("--prompt", PROMPTS[0], "--seed", 1)
    assert (outcome.code, outcome.out) == (0, api.predict(PROMPTS[:1])[0] + "\n")
    start_up, summary = outcome.err.splitlines()
    assert start_up == api.describe()
    assert summary.startswith("1 answer, ")
    assert [path.name for path in folder.iterdir()] == ["in.jsonl"]


def test_a_prompt_flag_overrides_a_configs_data_file(command):
    Path("c.yaml").write_text("data_file: in.jsonl\noutput_file: out.jsonl")
    outcome = command("--config", "c.yaml", "--prompt", "hi", "--ignore_eos")
    assert read_records() == [{"src": "hi", "output": outcome.out[:-1], "finish_reason": "length"}]


@pytest.mark.parametrize("flags", [[], ["--benchmark"]])
def test_a_single_prompt_too_long_is_an_error(command, flags):
    outcome = command("--prompt", "b" * 600, *flags)
    assert (outcome.code, outcome.out.strip()) == (1, "")
    assert outcome.err.splitlines()[-1].startswith("predictor: error: ")


def test_the_example_speculates_unless_told_not_to(command, folder):
    model = write_tiny_model(folder / "roomy", max_position_embeddings=1024)
    flags = ["--model_name_or_path", model, "--max_length", 40, "--ignore_eos"]
    drafting = command(*flags, "--output_file", "out.jsonl")
    plain = command(*flags, "--speculate_method", "none")
    assert read_records()[0]["src"] == EXAMPLE_PROMPT
    assert drafting.out == plain.out
    assert re.search(r"tokens a step, \d+% of \d+ draft tokens? accepted", drafting.err)
    assert "1.00 tokens a step, nothing drafted" in plain.err


@pytest.mark.parametrize("source", [["--prompt", "hi"], ["--data_file", "in.jsonl"]])
def test_a_benchmark_decodes_to_full_length(command, source):
    outcome = command(*source, "--benchmark", "--batch_size", 2, "--max_length", 200, "--top_p", 1)
    assert re.fullmatch(
        r"Input length: \d+, output length: 200, batch size: 2, IPS: \S+ tokens/s, QPS: \S+ requests/s\n",
        outcome.out,
    )


@pytest.mark.parametrize("name", ["inference_with_reference", "top1", "topp_window", "exact"])
def test_each_config_runs_its_strategy(answer_file, name):
    flags = ["--config", CONFIGS / f"{name}.yaml", "--output_details", "--max_length", 60]
    outcome = answer_file(*flags)
    assert outcome.code == 0
    assert name in outcome.err.splitlines()[0]
    assert "warning" not in outcome.err
    lines = read_records()
    assert sum(line["stats"]["drafted"] for line in lines) > 0
    if name != "topp_window":
        assert answer_file(*flags, "--speculate_method", "none").code == 0
        assert [line["token_ids"] for line in read_records()] == [line["token_ids"] for line in lines]


@pytest.mark.parametrize("name", ["auto", "draft_model", "cost", "fixed", "margin", "rejection"])
def test_each_self_sizing_config_runs_its_strategy(answer_file, tiny_model, name):
    path = CONFIGS / f"{name}.yaml"
    config = PredictorArgument(config=str(path))
    assert name in (config.speculate_method, config.speculate_draft_policy, config.speculate_verify_strategy)
    flags = ["--config", path, "--output_details"]
    if config.draft_model_name_or_path:
        flags += ["--draft_model_name_or_path", tiny_model]
    outcome, lines = answer_file(*flags), read_records()
    assert (outcome.code, "warning" in outcome.err) == (0, False)
    if config.speculate_draft_policy != "cost":  # which may find that no draft pays
        assert sum(line["stats"]["accepted"] for line in lines) > 0
    if name != "rejection":
        assert answer_file(*flags, "--speculate_method", "none").code == 0
        assert [line["token_ids"] for line in read_records()] == [line["token_ids"] for line in lines]


def test_a_terminal_gets_no_commands_from_the_text(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stdout", terminal)
    show("a\x1b[2J\r\n\tb")
    assert terminal.getvalue() == "a\\x1b[2J\n\tb"


@pytest.mark.real_model
def test_a_real_model_copies_most_of_the_example(command):
    outcome = command("--model_name_or_path", "HuggingFaceTB/SmolLM2-135M-Instruct", "--max_length", 96)
    assert "lowest = min(scores)" in outcome.out
    assert float(re.search(r"([\d.]+) tokens a step", outcome.err)[1]) > 2
