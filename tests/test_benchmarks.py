import ast
import json
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import entropy

from benchmarks import targets, workloads
from benchmarks.__main__ import main
from benchmarks.divergence import mean_divergence
from benchmarks.kernels import measure_rows
from predictor import PredictorArgument, create_predictor
from tests.gguf_model import write_gguf


def test_one_command_measures_us_and_reports_what_could_not_run(tiny_model, tmp_path, capsys):
    output, data = tmp_path / "out.json", tmp_path / "in.jsonl"
    output.write_text("old")
    data.write_text('{"src": "ab ab ab"}\n{"src": "c d c d"}\n')
    flags = "--formats int8 --measure edits spec_bench long_context prefill batch kl --peers llama_cpp"
    flags += " --methods ngram missing --max_tokens 6 --repeats 1 --threads 1"
    flags += " --context_tokens 40 --prefill_tokens 40 --kl_tokens 80"
    paths = {"models": tiny_model, "edits_file": data, "output_file": output, "cache_folder": tmp_path}
    paths["peer_python"] = tmp_path / "no-python"
    assert main([*flags.split(), *(f"--{name}={path}" for name, path in paths.items())]) == 0

    sections = {section["measurement"]: section for section in json.loads(output.read_text())["sections"]}
    figures = {
        name: {f["name"]: f["value"] for f in section["figures"]} for name, section in sections.items()
    }
    assert figures["edits"]["ngram, answers equal to plain"] == 2
    assert [run["side"] for run in sections["edits"]["runs"]] == [
        f"ours {label}" for label in ("plain", "ngram", "plain", "ngram")
    ]
    assert figures["edits"]["llama_cpp"] is figures["edits"]["ours missing"] is None
    assert figures["spec_bench"] == {"spec_bench": None}
    assert figures["prefill"]["ours, tokens/s"] > 0
    assert figures["long_context"]["ours, tokens/s"] > 0
    assert figures["batch"]["eight over one"] > 0
    assert 0 < figures["kl"]["ours, mean KL"] < 0.1
    layers, norms = 2 * 64 * (128 + 64 + 3 * 160), 5 * 64
    bits = 8.5 * (layers + 2 * 288 * 64) + 32 * norms  # the 260 tokens are padded to whole panels
    assert figures["kl"]["bits a weight"] == round(bits / (layers + 2 * 260 * 64 + norms), 3)
    assert "not run" in capsys.readouterr().out
    assert (tmp_path / "out.json.bak1").read_text() == "old"


def test_a_gguf_format_measures_the_shared_file(tiny_model, tmp_path):
    write_gguf(tmp_path / f"{tiny_model.name}-Q4_0.gguf", tiny_model, "Q4_0")
    flags = "--formats Q4_0 Q1_0 --measure kl --peers --threads 1 --kl_tokens 40"
    paths = {"models": tiny_model, "output_file": tmp_path / "out.json", "cache_folder": tmp_path}
    paths["peer_python"] = tmp_path / "no-python"
    assert main([*flags.split(), *(f"--{name}={path}" for name, path in paths.items())]) == 0
    present, missing = json.loads((tmp_path / "out.json").read_text())["sections"]
    figures = {figure["name"]: figure["value"] for figure in present["figures"]}
    assert 0 < figures["ours, mean KL"] < 1
    assert figures["bits a weight"] < 5  # our own int4 would keep the two tables at 6 bits
    assert "Q1_0.gguf is missing" in json.dumps(missing)


def test_the_output_may_not_replace_an_input(tmp_path, capsys):
    assert main([f"--{name}={tmp_path / 'a'}" for name in ("edits_file", "output_file")]) == 1
    assert "change --output_file" in capsys.readouterr().err


def test_both_kinds_of_prompt_file_are_spread_over_their_tasks(tmp_path):
    pairs = [("a", "writing"), ("b", "coding"), ("c", "qa"), ("d", "qa")]
    ours = [{"src": text, "task": "qa" if task == "qa" else "chat"} for text, task in pairs]
    theirs = [{"turns": [text, "more"], "category": task} for text, task in pairs]
    for records in (ours, theirs):
        (tmp_path / "f").write_text("\r\n".join(map(json.dumps, records)), encoding="utf-8-sig")
        assert workloads.from_file(str(tmp_path / "f"), 3) == ["a", "c", "b"]


def test_each_edit_holds_a_function_with_the_name_to_change():
    for prompt, (_, _, old, _) in zip(workloads.edits(None), workloads.EDITS, strict=True):
        source = prompt.split("```")[1].removeprefix("python")
        assert old in {node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)}


def test_the_useless_model_disagrees_with_its_source(tiny_model, tmp_path):
    answers = [
        create_predictor(PredictorArgument(model_name_or_path=str(folder), temperature=0, max_length=1))
        .generate(["hello"])[0]
        .token_ids
        for folder in (tiny_model, workloads.useless_model(tiny_model, tmp_path / "useless"))
    ]
    assert answers[0] != answers[1]


def test_divergence_equals_scipys(tmp_path):
    reference, other = np.random.default_rng(0).normal(size=(2, 5, 30))
    np.save(tmp_path / "r.npy", reference)
    expected = entropy(softmax(reference, -1), softmax(other, -1), axis=-1).mean()
    assert mean_divergence(str(tmp_path / "r.npy"), other) == pytest.approx(expected)


def test_the_cost_of_rows_is_measured_time_over_measured_time():
    """Also where one row beats its bandwidth target."""
    run, figures = {"seconds": {"1": 1.0, "4": 1.2}, "bytes_per_pass": 96, "bandwidth": 100}, {}
    report = SimpleNamespace(
        record=lambda *_: None, figure=lambda name, value, *_, **__: figures.update({name: value})
    )
    worker = SimpleNamespace(call=lambda _: run)
    measure_rows(SimpleNamespace(report=report, target_format="int4", model="1.7B", worker=lambda _: worker))
    assert figures["cost of 4 rows"] == 1.2


@pytest.mark.parametrize(
    ("kind", "temperature", "batch_size", "bound"),
    [("auto", 0, 1, 1.5), ("auto", 0.7, 1, 1.35), ("auto", 0, 8, 0.97), ("auto", 1, 1, None)],
)
def test_targets_apply_only_to_their_own_settings(kind, temperature, batch_size, bound):
    target = targets.over_own_plain(("360M", "bf16", kind, "spec_bench"), temperature, batch_size)
    assert (target and target.bound) == bound
