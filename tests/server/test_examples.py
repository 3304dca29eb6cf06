"""The manual's examples, the benchmarks and a real model, each against a real server."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from benchmarks.server import soak, speed
from benchmarks.server.leaks import Size, stays_level
from benchmarks.server.process import ServerProcess
from predictor import PredictorArgument, create_predictor

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs/server.md"
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("language", ["python", "bash"])
@pytest.mark.parametrize("page", [PAGE, *ROOT.glob("tests/promises/manuals/*")], ids=lambda page: page.stem)
def test_the_manuals_examples_run(server, page, language):
    if language == "bash" and not shutil.which("curl"):
        pytest.skip("curl is not installed")
    before = server.metrics()["time_to_first_token_seconds_count"]
    for code in re.findall(
        rf"needs a server.*\n```{language}\n((?s:.*?))```", page.read_text(encoding="utf-8")
    ):
        code = code.replace("http://127.0.0.1:8080", server.url)
        if language == "python":
            exec(code, {})
        else:
            subprocess.run(["bash", "-ec", code], check=True, capture_output=True)
    assert server.metrics()["time_to_first_token_seconds_count"] == before + 2


def test_the_manual_lists_every_metric(server):
    server.fetch("/health")
    names = {re.sub(r":.*|_(bucket|count|sum)\b.*", "", name) for name in server.metrics()}
    _, section = PAGE.read_text(encoding="utf-8").split("## Metrics")
    assert [name for name in names if f"`{name}`" not in section] == []


def test_a_short_soak(server):
    clauses = soak.soak(server, clients=16, requests=160)
    for process in ("HTTP", "engine"):  # this server's cache is far from full
        del clauses[f"no growth in {process} memory"]
    assert [(clause, seen) for clause, (held, seen) in clauses.items() if not held] == []


def test_the_soak_tells_a_leak_from_a_buffer():
    def is_level(heaps, requests_each):
        return stays_level([Size(heap, 0) for heap in heaps], requests_each)[0]

    assert is_level([0] * 5 + [8 << 20] * 5, 200)
    assert not is_level([step * 200 * 100 for step in range(10)], 200)
    assert not is_level([step * 1000 * 32 for step in range(10)], 1000)
    assert not stays_level([Size(0, step << 22) for step in range(10)], 200)[0]


def test_the_speed_benchmark_runs(server, model):
    predictor = create_predictor(PredictorArgument(model_name_or_path=model, num_threads=1))
    sides = speed.Sides(server, predictor, tokens=4, prefix=100)
    before = server.settled()["cached_tokens_total"]
    sides.first_tokens()
    assert server.settled()["cached_tokens_total"] - before == 100
    figures = list(speed.measure(sides, rounds=1))
    assert [target for _, target, _ in figures] == [0.95, 0.95, 0.4, 3.5, 10]
    assert all(side > 0 < base for *_, speeds in figures for side, base in speeds)


@pytest.mark.real_model
def test_a_real_model():
    with ServerProcess(REAL_MODEL) as server:
        create = server.ready().client.chat.completions.create
        fields = {"model": REAL_MODEL, "temperature": 0, "max_tokens": 24}
        question = [{"role": "user", "content": "What is the capital of France?"}]
        first = create(messages=question, **fields)
        (choice,) = first.choices
        assert "Paris" in choice.message.content
        assert choice.finish_reason == "stop"

        turns = [*question, choice.message.to_dict(), {"role": "user", "content": "And of Italy?"}]
        cached = create(messages=turns, logprobs=True, **fields)
        assert cached.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1
        prediction = {"type": "content", "content": cached.choices[0].message.content}
        fresh = create(
            messages=turns, logprobs=True, prediction=prediction, extra_body={"cache_prompt": False}, **fields
        )
        assert fresh.choices == cached.choices
        assert fresh.usage.completion_tokens_details.accepted_prediction_tokens > 0

        # As llama-server gives them.
        tokens = [1, 88, 2756, 31394, 15107, 116, 243]
        assert (
            server.json("/tokenize", {"content": "<|im_start|>héllo 🦙", "add_special": True})["tokens"]
            == tokens
        )
        assert server.json("/detokenize", {"tokens": tokens})["content"] == "<|im_start|>héllo 🦙"
