"""The benchmarks' GGUF files of real shapes, at small sizes."""

import math

import numpy as np
import pytest

from benchmarks.same_logits import PROMPT, compare
from benchmarks.shaped_files.blocks import random_rows, stored_shape
from benchmarks.shaped_files.files import write_adapter, write_model
from benchmarks.shaped_files.shapes import MODELS, kinds, tensors
from predictor.checkpoints.gguf.file import GgufFile
from predictor.ops.blocks import decode
from tests.gguf_model import needs_llama_cpp, run_llama_cpp

SMALL = {"vocabulary": 1024, "hidden": 256, "inner": 256, "heads": 2, "kv_heads": 1, "head_dim": 128}


def small(name, **changes):
    shape = MODELS[name]
    heads = {"key_heads": 2, "value_heads": 4} if shape.value_heads else {}
    return shape._replace(**SMALL | heads | changes)


@pytest.mark.parametrize("kind", ["Q1_0", "Q4_K", "Q6_K"])
def test_drawn_blocks_are_centred_and_of_the_spread_that_was_asked_for(kind):
    weights = decode(random_rows(kind, 256, 1024, 0.02, np.random.default_rng(0)), kind)
    assert weights.shape == (256, 1024)
    assert abs(weights.mean()) < 2e-4
    assert weights.std() == pytest.approx(0.02, rel=0.05)


def test_bonsai_has_the_size_of_the_published_file():
    shape = MODELS["Bonsai-27B"]
    stored = kinds(shape)
    size = sum(
        4 * math.prod(sizes) if stored[name] == "F32" else math.prod(stored_shape(stored[name], *sizes))
        for name, sizes in tensors(shape)
    )
    assert 10e6 < 3_803_452_576 - size < 12e6  # the rest is its tokenizer


@needs_llama_cpp
@pytest.mark.parametrize(
    ("name", "mtp_layers"), [("Qwen3-1.7B", 0), ("Qwen3.5-0.8B", 0), ("Qwen3.5-0.8B", 1)]
)
def test_the_mix_of_kinds_is_that_of_llama_quantize(tmp_path, name, mtp_layers):
    shape = small(name, mtp_layers=mtp_layers)
    source = write_model(tmp_path / "source.gguf", shape._replace(mix="Q1_0"))
    run_llama_cpp("quantize", "--allow-requantize", source, tmp_path / "theirs.gguf", "Q4_K_M", 1)
    theirs = GgufFile(tmp_path / "theirs.gguf")
    assert kinds(shape) == {own: theirs.kind(own) for own in theirs.names}


@needs_llama_cpp
@pytest.mark.parametrize(("name", "mtp_layers"), [("Bonsai-27B", 0), ("Qwen3.5-0.8B", 1), ("Qwen3-1.7B", 0)])
def test_both_engines_load_them_and_differ_by_far_less_than_the_adapter_does(tmp_path, name, mtp_layers):
    shape = small(name, layers=4, mtp_layers=mtp_layers)
    model, adapter = (
        write_model(tmp_path / "model.gguf", shape),
        write_adapter(tmp_path / "lora.gguf", shape, 4),
    )
    _, gaps = compare(model, adapter, PROMPT, threads=1)
    assert gaps["ours"].divergence < 0.02 < gaps["llama.cpp without the adapter"].divergence / 5
