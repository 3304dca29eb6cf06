"""Clients that are too heavy for the test extra. Each test runs where its package is installed."""

import json
import os
import subprocess
import sys

import pytest

from benchmarks.server.process import ServerProcess
from tests.chat.parrot import TOOLS, say
from tests.clients.test_protocols import CALL, CITIES, PERSON, WRITTEN, Person, asking

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUIET = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@pytest.fixture(autouse=True)
def _quiet(monkeypatch):
    for name, value in QUIET.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain(server, use_responses_api):
    chat = pytest.importorskip("langchain_openai").ChatOpenAI(
        base_url=f"{server.url}/v1", api_key="none", model="any", use_responses_api=use_responses_api
    )
    called = f'<tool_call>\n{{"name": "Person", "arguments": {PERSON}}}\n</tool_call>'
    for method, written in [("json_schema", PERSON), ("json_mode", PERSON), ("function_calling", called)]:
        assert chat.with_structured_output(Person, method=method).invoke(say(written)) == Person(
            name="A", age=3
        )
    first, *others = chat.bind_tools(TOOLS).stream(say(WRITTEN))
    message = sum(others, first)
    assert [call["args"] for call in message.tool_calls] == CITIES
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": say("Cold.")} for call in message.tool_calls
    ]
    assert chat.bind_tools(TOOLS).invoke([("user", "?"), message, *results]).text == "Cold."


@pytest.mark.parametrize(("provider", "path"), [("openai", "/v1"), ("hosted_vllm", "/v1"), ("anthropic", "")])
def test_litellm(server, provider, path):
    litellm = pytest.importorskip("litellm")
    shared = {"model": f"{provider}/any", "api_base": server.url + path, "api_key": "none", "tools": TOOLS}
    asked = asking(WRITTEN if provider != "anthropic" else f"{CALL % 'Oslo'}\n{CALL % '東京'}")
    whole = litellm.completion(**shared, messages=asked)
    streamed = litellm.stream_chunk_builder(list(litellm.completion(**shared, messages=asked, stream=True)))
    for reply in (whole, streamed):
        message = reply.choices[0].message
        assert [json.loads(call.function.arguments) for call in message.tool_calls] == CITIES
        assert provider == "anthropic" or message.reasoning_content == "Hm."


@pytest.fixture(scope="module")
def real_server():
    with ServerProcess(MODEL, "--dtype", "float32") as process:
        yield process.ready()


@pytest.mark.real_model
def test_lm_eval_scores_as_with_transformers(request, tmp_path):
    lm_eval = pytest.importorskip("lm_eval")
    pairs = [("France", "Paris"), ("Italy", "Rome"), ("Japan", "Tokyo"), ("Peru", "Lima"), ("Mali", "Bamako")]
    cities = [city for _, city in pairs]
    rows = [
        {"q": f"The capital of {land} is", "cities": cities, "city": city, "at": at}
        for at, (land, city) in enumerate(pairs)
    ]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    shared = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.json")}}}
    shared |= {"test_split": "test", "doc_to_text": "q"}
    tasks = [
        {
            "task": "choose",
            "output_type": "multiple_choice",
            "doc_to_choice": "cities",
            "doc_to_target": "at",
        },
        {"task": "guess", "output_type": "loglikelihood", "doc_to_target": " {{city}}"},
        {"task": "read", "output_type": "loglikelihood_rolling", "doc_to_target": "{{q}} {{city}}."},
        {"task": "write", "output_type": "generate_until", "doc_to_target": " {{city}}"},
    ]
    tasks[-1]["generation_kwargs"] = {"until": ["."], "max_gen_toks": 6, "do_sample": False, "temperature": 0}
    url = request.getfixturevalue("real_server").url

    def results(model, /, **arguments):
        all_tasks = [shared | task for task in tasks]
        return lm_eval.simple_evaluate(model, arguments, tasks=all_tasks, device="cpu", bootstrap_iters=0)

    ours = results(
        "local-completions", model=MODEL, base_url=f"{url}/v1/completions", tokenizer_backend="huggingface"
    )
    theirs = results("hf", pretrained=MODEL, dtype="float32")
    assert len(theirs["results"]) == 4
    for name, scores in theirs["results"].items():
        figures = {key: value for key, value in scores.items() if isinstance(value, float)}
        assert figures
        assert {key: ours["results"][name][key] for key in figures} == pytest.approx(figures, rel=1e-3)
    assert [one["resps"] for one in ours["samples"]["write"]] == [
        one["resps"] for one in theirs["samples"]["write"]
    ]


@pytest.mark.real_model
def test_guidellm(request, tmp_path):
    pytest.importorskip("guidellm")
    url = request.getfixturevalue("real_server").url
    command = [os.path.join(os.path.dirname(sys.executable), "guidellm"), "run"]
    command += ["--backend", f"kind=openai_http,target={url}", "--profile", "kind=concurrent,streams=2"]
    command += ["--data", "kind=synthetic_text,prompt_tokens=32,output_tokens=8"]
    command += [
        "--constraint",
        "kind=max_requests,count=6",
        "--output",
        f"kind=json,path={tmp_path}/out.json",
    ]
    subprocess.run(command, check=True, cwd=tmp_path)
    (benchmark,) = json.loads((tmp_path / "out.json").read_text())["benchmarks"]
    assert [one["output_tokens"] for one in benchmark["requests"]["successful"]] == [8] * 6
