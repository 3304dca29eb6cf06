"""The migration page's command for a llama-completion job, against that job."""

import re
import subprocess
from pathlib import Path

import pytest

from predictor import Generation, Stats
from predictor.cli.main import main
from predictor.cli.summary import Summary
from tests.gguf_model import needs_llama_cpp, write_gguf
from tests.models.adapters import save_adapter
from tests.models.saved import save_with_transformers
from tests.models.test_families import MODELS
from tests.models.test_hybrids import LINEAR, write_hybrid_adapter

PAGE = (Path(__file__).parents[2] / "docs/migrating.md").read_text(encoding="utf-8")


def words_of(start):
    """Of the page's command that begins so, as a shell reads them."""
    command = re.search(rf"(?ms)^{start}.*?(?=\n```)", PAGE)[0]
    run = subprocess.run(["bash", "-c", rf"printf '%s\0' {command}"], capture_output=True, check=True)
    return run.stdout.decode().split("\0")[:-1]


@needs_llama_cpp
@pytest.mark.slow
def test_our_command_gives_the_text_of_llama_completion_and_counts_as_it_does(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    kind, settings = MODELS["Qwen3.5"]
    base = save_with_transformers(tmp_path / "base", kind, **settings)
    write_gguf(tmp_path / "Bonsai-27B-Q1_0.gguf", base)
    write_hybrid_adapter(tmp_path / "adapter.gguf", save_adapter(tmp_path / "peft", base, **LINEAR), base)
    theirs = subprocess.run(words_of("llama-completion -m Bonsai"), capture_output=True, check=True)
    capsys.readouterr()
    assert main(words_of("predictor --model_name_or_path Bonsai")[1:]) == 0
    ours, answer = capsys.readouterr(), theirs.stdout.partition(b"Assistant:")[2].decode(errors="replace")
    assert len(answer) > 10
    assert ours.out.rstrip("\n") == answer.rstrip("\n")
    counts = re.findall(rb"eval time = +[\d.]+ ms / +(\d+)", theirs.stderr)
    pattern = r"; load \d+ ms, prompt \d+ ms / (\d+) tokens .*, generation \d+ ms / (\d+) tokens"
    assert re.search(pattern, ours.err).groups() == tuple(count.decode() for count in counts)


@pytest.mark.parametrize("answers", [1, 2])
def test_the_times_of_one_answer_are_given_apart(answers):
    summary, stats = Summary(load_seconds=1.5), Stats(prompt_tokens=20, prefill_s=0.25, decode_s=2.0)
    for _ in range(answers):
        summary.add(Generation(token_ids=[0] * 9, stats=stats, finish_reason="length"))
    times = "; load 1500 ms, prompt 250 ms / 20 tokens (80.00 tokens/s), "
    times += "generation 2000 ms / 8 tokens (4.00 tokens/s)"
    assert summary.line().endswith(times if answers == 1 else "the length limit")
