"""The first run: what was asked, the answer, and what speculation gained."""

import json
import re
import sys
import textwrap

import pytest

from predictor import Generation, Stats
from predictor.cli.console import GREEN
from predictor.cli.example import EXAMPLE_PROMPT, comparison
from tests.tiny_model import write_tiny_model


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("roomy"), max_position_embeddings=1024)


@pytest.fixture
def example(command, roomy):
    fixed = ["--speculate_draft_policy", "fixed"]  # so that the counts don't depend on timing
    return lambda *flags: command(
        "--model_name_or_path", roomy, "--max_length", 40, "--ignore_eos", *fixed, *flags
    )


def test_the_example_shows_its_prompt_and_compares_with_plain_decoding(example):
    outcome, plain = example(), example("--speculate_max_draft_token_num", 0)
    assert textwrap.indent(EXAMPLE_PROMPT, "  ") + "\n\nAnswer:\n" in outcome.err
    assert outcome.out == plain.out  # the answer alone, once
    passes = dict(re.findall(r"  (plain decoding|speculation) +(\d+) passes", outcome.err))
    assert int(passes["speculation"]) < int(passes["plain decoding"]) == 40
    assert f"{40 / int(passes['speculation']):.2f} tokens a step" in outcome.err
    assert outcome.err.splitlines()[-1].startswith("Speculation gave the same text, ")
    assert "without speculation" not in plain.err


def test_a_sampled_example_is_compared_on_the_same_draws_and_is_new_each_time(example):
    first, second = (example("--temperature", 5, "--top_p", 1) for _ in range(2))
    assert "gave the same text" in first.err
    assert first.out != second.out
    assert example("--temperature", 5, "--seed", 1).out == example("--temperature", 5, "--seed", 1).out


def test_a_trace_of_the_example_holds_one_answer(example, folder):
    assert example("--trace", "steps.jsonl").code == 0
    steps = map(json.loads, (folder / "steps.jsonl").read_text(encoding="utf-8").splitlines())
    assert len({step["answer"] for step in steps}) == 1


def test_a_prompt_of_the_users_is_not_repeated_or_compared(example):
    assert len(example("--prompt", "abc abc abc ab").err.splitlines()) == 2


@pytest.mark.parametrize(
    ("no_color", "flags", "is_green"), [("", [], True), ("1", [], False), ("", ["--color", "false"], False)]
)
def test_a_terminal_gets_the_drafts_in_green(example, monkeypatch, no_color, flags, is_green):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("NO_COLOR", no_color)
    outcome = example(*flags)
    assert (GREEN in outcome.out, "in green" in outcome.err) == (is_green, is_green)


def answer(tokens, steps, seconds):
    stats = Stats(steps=steps, prefill_s=9, decode_s=seconds)
    return Generation(finish_reason="stop", token_ids=tokens, stats=stats)


def test_the_comparison_counts_tokens_after_the_first_and_owns_up_to_a_loss():
    assert comparison(answer([1, 2, 3, 4, 5], 5, 0.5), answer([1, 2, 9], 2, 0.5)) == [
        "  plain decoding     5 passes of the model     8.0 tokens/s",
        "  speculation        2 passes of the model     4.0 tokens/s",
        "Speculation gave a different text, 0.5 times as fast after the first token.",
    ]
    assert "one token long" in comparison(answer([1], 1, 0), answer([1, 2], 1, 0.5))[0]
