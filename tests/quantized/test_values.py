"""A weight's values, against those that its format's own package gave."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

from predictor import PredictorError
from predictor.checkpoints.quantized import reader
from predictor.checkpoints.quantized.weights import open_safetensors
from predictor.checkpoints.safetensors import index_safetensors
from predictor.checkpoints.stored_array import StoredArray
from predictor.ops.blocks import decode
from predictor.ops.formats import BLOCK_FORMATS
from tests.checkpoints.faults import refused
from tests.quantized.files import AWQ, FP8, GPTQ, RECORDED, compressed, digest, quantize

with safe_open(RECORDED, "np") as file:
    CASES = json.loads(file.metadata()["cases"])
KINDS = {
    "uint4_128": ["awq 128", "gptq 2, one group", "packed 4"],
    "uint4_32": ["awq 64", "gptq 3", "gptqmodel 4", "gptqmodel 3", "packed 4, zeros"],
    "scattered uint4_32": ["gptq 4, scattered", "gptqmodel 2, v2"],
    "Q8_0": ["gptq 8", "packed 8", "int8"],
    "uint3": ["packed 3, groups of 16"],
    "uint8": ["int8, zeros"],
    "FP8": ["float8", "float8, partial blocks", "fp8", "fp8, stacked", "fp8, one scale"],
}
WEIGHT = np.random.default_rng(0).standard_normal((160, 256), np.float32)


@pytest.fixture
def opened(tmp_path):
    def open_module(config, tensors):
        path = tmp_path / "model.safetensors"
        save_file({f"m.{name}": np.array(own, order="C") for name, own in tensors.items()}, path)
        return open_safetensors([path], {"quantization_config": config}, None)

    return open_module


def recorded(case):
    stored = {name.partition("."): array for name, array in index_safetensors(RECORDED).items()}
    return {name: array.read() for (own, _, name), array in stored.items() if own == case}


@pytest.mark.parametrize("case", CASES)
def test_values_equal_those_of_the_package(opened, case):
    weights = opened(CASES[case]["config"], recorded(case))
    values, kind = weights.read("m.weight"), weights.dtype("m.weight")
    assert digest(values) == CASES[case]["values"]
    assert list(weights.shape("m.weight")) == CASES[case]["shape"]
    assert case in KINDS[kind]
    assert np.array_equal(weights.read("m.weight", 1, 10), values[1:10])
    name = "m.weight"
    if kind.startswith("scattered"):
        name, values = "m.sorted_weight", values[:, weights.read("m.input_order").astype(int)]
        assert np.array_equal(weights.read(name), values)
    if (kind := weights.dtype(name)) in BLOCK_FORMATS:
        assert np.array_equal(decode(weights.read_blocks(name), kind), values)


@pytest.mark.parametrize(("layout", "config"), [("awq", AWQ), ("gptq", GPTQ), ("packed", compressed())])
def test_slabs_read_the_codes_once_and_keep_nothing(opened, monkeypatch, layout, config):
    tensors, values = quantize(WEIGHT, layout, size=config.get("group_size", 32))
    weights, sizes, read = opened(config, tensors), [], StoredArray.read
    kind = weights.dtype("m.weight")
    monkeypatch.setattr(reader, "_CHUNK_WEIGHTS", 1)
    monkeypatch.setattr(StoredArray, "read", lambda *own: sizes.append((got := read(*own)).nbytes) or got)
    for _ in range(2):
        sizes.clear()
        slabs = [weights.read_blocks("m.weight", *ends) for ends in [(0, 13), (13, 150), (150, 999)]]
        assert np.array_equal(decode(np.concatenate(slabs), kind), values)
        assert WEIGHT.size / 2 < sum(sizes) < WEIGHT.size * 0.6


def test_a_stack_has_zeros_for_each_matrix(opened):
    each = [quantize(WEIGHT[:16], "packed"), quantize(WEIGHT[16:32], "packed", is_symmetric=True)]
    each[1][0]["weight_zero_point"] = np.full((2, 8), 0x88888888, np.uint32).view(np.int32)
    tensors = {name: np.stack([own[name] for own, _ in each]) for name in each[0][0]}
    weights = opened(compressed(symmetric=False), tensors | {"weight_shape": np.array([2, 16, 256])})
    assert np.array_equal(weights.read("m.weight"), np.concatenate([values for _, values in each]))


@pytest.mark.parametrize(
    ("change", "kind", "warns"),
    [
        (lambda scales: scales, "uint4_32", False),
        (lambda scales: scales * np.where(np.arange(8) == 3, 1e-6, 1), "uint4_32", True),
        (lambda scales: scales * 1e-6, "float32", False),
        (lambda scales: scales * np.where(np.arange(8) == 3, 1e6, 1), "float32", False),
    ],
)
def test_bfloat16_scales_are_kept_or_reported(opened, caplog, change, kind, warns):
    tensors, _ = quantize(WEIGHT, "packed", is_symmetric=True)
    levels = opened(compressed(), tensors | {"weight_scale": np.ones((160, 8), np.float16)}).read("m.weight")
    scales = change(tensors["weight_scale"].astype(np.float32)).astype(ml_dtypes.bfloat16)
    weights = opened(compressed(), tensors | {"weight_scale": scales})
    values = levels * scales.astype(np.float32).repeat(32, 1)
    assert np.array_equal(weights.read("m.weight"), values)
    assert weights.dtype("m.weight") == kind
    held = np.concatenate([weights.read_blocks("m.weight", 0, 64), weights.read_blocks("m.weight", 64)])
    held = held.view(np.float32) if kind == "float32" else decode(held, kind)
    assert np.abs(held - values).max() <= 8 * 2.0**-25 * warns
    assert caplog.text.count("rounding scales to float16") == warns


@pytest.mark.parametrize("blank", [None, 0, -1])
def test_groups_may_be_left_out_or_blank_unless_they_are_scattered(opened, blank):
    tensors, values = quantize(WEIGHT, "gptq")
    del tensors["g_idx"]
    tensors |= {} if blank is None else {"g_idx": np.full(256, blank, np.int32)}
    assert np.array_equal(opened(GPTQ, tensors).read("m.weight"), values)
    with refused("fits none|does not put 32 inputs in each group"):
        opened(GPTQ | {"desc_act": True}, tensors)


@pytest.mark.parametrize(
    ("layout", "config", "changes", "message"),
    [
        ("gptq", GPTQ | {"bits": 8}, {}, r"'m.qweight' in .* fits none .*qweight int32 \[32, 160\]"),
        ("gptq", GPTQ | {"group_size": 64}, {}, "fits none"),
        ("gptq", GPTQ | {"dynamic": {"a": {"group_size": 33}}}, {}, "fits several"),
        ("gptq", AWQ | {"group_size": 32}, {}, "fits none"),
        ("gptq", GPTQ, {"g_idx": np.arange(256, dtype=np.int32)}, "damaged .'m.g_idx' does not put"),
        ("gptq", GPTQ, {"scales": np.full((8, 160), np.nan, np.float16)}, "damaged .a scale of 'm.qweight'"),
        ("gptq", GPTQ, {"weight": WEIGHT}, "'m.weight' in .* is also stored quantized"),
        ("gptq", None, {}, "'m.qweight' in .* is quantized, but config.json has no quantization_config"),
        ("packed", compressed(symmetric=False), {"weight_zero_point": None}, "fits none"),
        ("packed", compressed(actorder="group"), {}, "fits none"),
        ("packed", compressed(), {"weight_shape": np.array([160, 2**40])}, "fits none"),
        ("fp8", FP8, {"weight_scale_inv": None}, "stored as float8_e4m3fn"),
        ("fp8", FP8, {"weight_scale_inv": np.ones((4, 6), np.uint8)}, "fits none"),
        ("fp8", FP8, {"weight": WEIGHT}, "fits none"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(opened, layout, config, changes, message):
    tensors = {name: own for name, own in (quantize(WEIGHT, layout)[0] | changes).items() if own is not None}
    with refused(message):
        opened(config, tensors).dtype("m.weight")


@pytest.mark.parametrize("case", CASES)
def test_a_tensor_of_any_other_shape_or_type_is_read_or_refused(opened, case):
    tensors, refusals = recorded(case), 0
    for name, own in tensors.items():
        for other in (own.T, own.ravel(), own.ravel()[:0], own.ravel()[0], own[None], own.astype(np.float64)):
            try:
                weights = opened(CASES[case]["config"], tensors | {name: other})
                weights.read("m.weight")
                weights.read_blocks("m.weight")
            except PredictorError:
                refusals += 1
    assert refusals >= 6
