"""Starting on a GPU: the check against the CPU, and what Paddle's GPU build does besides."""

import json
import os

import numpy as np
import pytest

from benchmarks.cuda.check_products import KERNELS
from predictor.cli.main import main
from predictor.errors import PredictorError
from predictor.ops import framework, loading, start_check
from predictor.ops import program as code
from predictor.ops.cuda import CudaOps
from predictor.ops.framework import paddle
from predictor.training.network import FROZEN, Network

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize(("config", "device"), [("top1", []), ("topp_window", ["--device", "gpu"])])
def test_the_command_checks_the_gpu_and_drafts_on_it(
    gpu_paddle, tiny_model, tmp_path, capsys, config, device
):
    (tmp_path / "in.jsonl").write_text('{"src": "aaababbb"}')
    flags = ["--config", f"{os.path.dirname(__file__)}/../../configs/{config}.yaml", "--output_details"]
    flags += [
        "--model_name_or_path",
        str(tiny_model),
        "--dtype",
        "bfloat16",
        "--max_length",
        "12",
        "--seed",
        "0",
    ]
    flags += ["--logit_bias", '{"97": 100, "98": 100}', "--data_file", str(tmp_path / "in.jsonl")]
    assert main([*flags, *device, "--output_file", str(tmp_path / "out.jsonl")]) == 0
    assert f"gpu (emulated); inference_with_reference verified by {config}" in capsys.readouterr().err
    assert json.loads((tmp_path / "out.jsonl").read_text())["stats"]["accepted"] > 0


def scaled(out):
    return out * 1.05


def one_bit_off_in_a_small_pass(out):
    return np.nextafter(out, 0) if len(out) == 9 else out


def faulting(out):
    raise OSError("(External) CUDA error(700), an illegal memory access was encountered.\n  [Hint: ...]")


def another_draw(out):
    out[1, 0, 0] += 1
    return out


@pytest.mark.parametrize(
    ("op", "spoil", "symptom"),
    [
        ("run", scaled, r"float16 logits are \d\.\d% off the CPU's"),
        ("run", lambda out: out * np.nan, "float16 logits are nan% off"),
        ("run", one_bit_off_in_a_small_pass, "float16 logits change with the row count"),
        ("run", faulting, r"CUDA error\(700\)"),
        ("sample", another_draw, "samples other tokens"),
    ],
)
def test_a_gpu_that_computes_wrongly_is_not_used(gpu_paddle, monkeypatch, caplog, op, spoil, symptom):
    right = getattr(CudaOps, op)
    monkeypatch.setattr(start_check, "CASES", start_check.CASES[:1])

    def wrong(ops, *given):
        out = right(ops, *given)
        return [ops.tensor(spoil(out[0].numpy()))] if op == "run" else ops.tensor(spoil(out.numpy()))

    monkeypatch.setattr(CudaOps, op, wrong)
    with pytest.raises(
        PredictorError, match=f"^emulated failed the check at start: .*{symptom}.*device cpu$"
    ):
        loading.load_ops(device="gpu")
    assert loading.load_ops().device == "cpu"
    assert caplog.text.count("running on the CPU, because emulated failed the check") == 1


@pytest.mark.parametrize(
    ("kind", "symptom"), [(code.DeltaRule, "recurrent layers' rows are"), (code.Top, "drafts other tokens")]
)
def test_recurrent_layers_and_the_top_are_checked_too(ops, monkeypatch, kind, symptom):
    monkeypatch.setattr(start_check, "CASES", start_check.CASES[:1])
    monkeypatch.setattr(start_check, "BLOCK_CASES", ())
    right = ops.run

    def wrong(program, call):
        out = right(program, call)
        return [ops.tensor(scaled(out[0].numpy()))] if isinstance(program.instructions[-1], kind) else out

    monkeypatch.setattr(ops, "run", wrong)
    with pytest.raises(PredictorError, match=symptom):
        start_check.check_against(ops, loading.load_ops(device="cpu"))


def test_the_check_covers_every_format():
    assert {*(case.format for case in start_check.CASES), *start_check.BLOCK_CASES} == set(KERNELS)


def test_only_our_card_has_its_pool_emptied(gpu_paddle, ops, monkeypatch):
    selected = []
    monkeypatch.setattr(paddle.device.cuda, "empty_cache", lambda: selected.append(dict(gpu_paddle)))
    ops.free_memory()
    assert selected == [{"FLAGS_selected_gpus": "0"}]
    assert gpu_paddle == {"FLAGS_selected_gpus": ""}


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (RuntimeError("Unsupported GPU architecture"), "has no code for emulated; .*cu129 or cu130"),
        (OSError("(External) CUDA error(2), out of memory.\n  [Hint: ...]"), "emulated has no free memory"),
        (MemoryError(), "emulated has no free memory"),
        (OSError("C++ Traceback\n0 f()\nError Message Summary:\n----\nno driver"), r"emulated \(no driver\)"),
    ],
)
def test_a_card_that_paddle_cannot_start_is_one_line(gpu_paddle, monkeypatch, caplog, error, message):
    def fail(*arguments, **keywords):
        raise error

    monkeypatch.setattr(paddle, "empty", fail)
    with pytest.raises(PredictorError, match=f"^[^\n]*{message}[^\n]*$"):
        loading.load_ops(device="gpu")
    assert loading.load_ops().device == "cpu"
    assert "running on the CPU" in caplog.text


def test_the_note_that_paddle_logs_with_its_context_is_not_shown(gpu_paddle, monkeypatch, capfd):
    notes, empty = [b"Please NOTE: device: 0\n"], paddle.empty

    def noting(*arguments, **keywords):
        while notes:
            os.write(2, notes.pop())
        return empty(*arguments, **keywords)

    monkeypatch.setattr(paddle, "empty", noting)
    loading._load_cuda_ops().wait()
    assert not notes
    assert capfd.readouterr().err == ""


def test_training_puts_an_array_of_one_element_on_the_gpu(gpu_paddle, ops, monkeypatch):
    """`to_tensor` would fill it in on the default device, without handing the place to the constructor."""
    places, construct = [], framework._construct
    monkeypatch.setattr(framework, "_construct", lambda *given: places.append(given[2]) or construct(*given))
    network = Network({name: np.ones((2, 2), np.float32) for name in FROZEN}, ops)
    places.clear()
    assert network.tensor(np.ones(1, np.float32)).numpy().tolist() == [1]
    assert places == [network._place]
