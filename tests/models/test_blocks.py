"""Loading a checkpoint that stores GGUF blocks. The `gguf` package encodes and decodes them."""

import logging
import re
from dataclasses import replace

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from gguf.quants import dequantize, quantize

from predictor.model_loader import matrices
from predictor.model_loader.decoder import Decoder
from predictor.model_loader.families import record
from predictor.model_loader.loading import open_checkpoint
from predictor.ops.loading import load_ops
from tests.checkpoints.faults import refused
from tests.tiny_model import write_tiny_model

SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 32, "num_key_value_heads": 1}  # keys and values start inside a panel
SCALE_PLACES = {"Q4_K": (0, 2), "Q6_K": (208,), "Q3_K": (108,), "Q1_0": (0,)}


def encode(rows, kind):
    """Blocks and their values. Kinds that the package cannot write get random codes."""
    if kind not in SCALE_PLACES:
        blocks = quantize(rows, GGMLQuantizationType[kind])
        return blocks, dequantize(blocks, GGMLQuantizationType[kind])
    count, size = (128, 18) if kind == "Q1_0" else GGML_QUANT_SIZES[GGMLQuantizationType[kind]]
    rng = np.random.default_rng(0)
    each = rng.integers(256, size=(rows.size // count, size), dtype=np.uint8)
    scales = rng.uniform(1e-4, 2e-4, (len(each), 1)).astype(np.float16)
    for place in SCALE_PLACES[kind]:
        each[:, place : place + 2] = scales.view(np.uint8)
    blocks = each.reshape(len(rows), -1)
    if kind != "Q1_0":
        return blocks, dequantize(blocks, GGMLQuantizationType[kind])
    signs = (each[:, 2:, None] >> np.arange(8) & 1).reshape(-1, 128) * 2 - 1
    return blocks, (signs * scales).astype(np.float32).reshape(rows.shape)


class BlockSource:
    """Matrices are of `kind`, but for those that `others` names."""

    def __init__(self, floats, kind, others):
        self.floats, self.kind, self.others = floats, kind, others

    def __contains__(self, name):
        return name in self.floats

    def __iter__(self):
        return iter(self.floats)

    def shape(self, name):
        return self.floats.shape(name)

    def dtype(self, name):
        return self.others.get(name.split(".")[-2], self.kind) if len(self.shape(name)) == 2 else "float32"

    def read(self, name, start=0, stop=None):
        rows, kind = self.floats.read(name), self.dtype(name)
        return (rows.astype(kind) if "float" in kind else encode(rows, kind)[1])[start:stop]

    def read_blocks(self, name, start=0, stop=None):
        return encode(self.floats.read(name), self.dtype(name))[0][start:stop]


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    return open_checkpoint(str(write_tiny_model(tmp_path_factory.mktemp("blocks"), **SIZES)))


@pytest.fixture
def load(floats, monkeypatch):
    monkeypatch.setattr(matrices, "SLAB_WEIGHTS", 96 * 256)

    def load(kind, others=None, **options):
        """The model, the format of each matrix, and how far each module is from its stored values."""
        source = BlockSource(floats.weights, kind, others or {})
        model = Decoder(replace(floats, weights=source), load_ops(1), **options)
        graph, errors = record(floats.config).graph, {}
        held = [*(product.matrix for product in model.products), model.embedding]
        for matrix, joined in zip(held, [*graph.products, *graph.tables], strict=True):
            rows = model.ops.embed(range(matrix.outputs), matrix).numpy()
            if joined.is_swiglu:
                pieces = rows.reshape(-1, 2, 16, 256).swapaxes(0, 1).reshape(2, -1, 256)
            else:
                pieces = np.split(rows, np.cumsum(list(joined.modules.values()))[:-1])
            for module, piece in zip(joined.modules, pieces, strict=True):
                stored = source.read(f"{module}.weight").astype(np.float32)
                errors[module.split(".")[-1]] = np.linalg.norm(piece - stored) / np.linalg.norm(stored)
        return model, " ".join(matrix.format for matrix in held), errors

    return load


@pytest.mark.parametrize(
    ("kind", "others", "formats", "storage"),
    [
        ("Q8_0", {}, "int8 " * 6, "Q8_0"),
        ("Q4_0", {"lm_head": "Q8_0"}, "int4 int4 int4 int4 int8 int4", "Q4_0 + Q8_0"),
        ("Q1_0", {}, "int1 " * 6, "Q1_0"),
        (
            "Q4_0",
            {"v_proj": "Q8_0", "up_proj": "Q1_0"},
            "int8 int4 int4 int4 int4 int4",
            "Q4_0 + Q1_0 + Q8_0",
        ),
        ("Q1_0", {"up_proj": "Q8_0"}, "int1 int1 int8 int1 int1 int1", "Q1_0 + Q8_0"),
        ("Q8_0", {"k_proj": "float16"}, "float32 int8 int8 int8 int8 int8", "Q8_0 + float16"),
        ("float16", {"lm_head": "float32"}, "float16 " * 4 + "float32 float16", "float16 + float32"),
    ],
)
def test_kinds_with_a_kernel_keep_every_value(load, caplog, kind, others, formats, storage):
    model, held, errors = load(kind, others)
    assert (held, model.storage, model.cache_shapes(16)[0].dtype) == (formats.strip(), storage, "float16")
    assert not any(errors.values())
    assert not caplog.records


def test_other_kinds_are_converted_and_one_line_says_so(load, caplog):
    others = {"v_proj": "Q6_K", "up_proj": "Q4_0", "down_proj": "Q3_K", "lm_head": "Q5_0"}
    model, held, errors = load("Q4_K", others)
    assert held == "int6 int6 int8 int4 int6 int6"
    assert errors["up_proj"] == 0  # though it shares a matrix with a converted part
    assert errors["gate_proj"] < 0.008
    assert errors.pop("down_proj") < 0.1
    assert max(errors.values()) < 0.03
    assert "Q4_K as int6" in model.storage
    (warning,) = caplog.records
    assert (warning.name, warning.levelno) == ("predictor", logging.WARNING)
    assert "Q3_K to int4, Q4_K to int6, Q4_K to int8, Q5_0 to int6, Q6_K to int6" in warning.message
    in_memory, in_file = map(float, re.findall(r"([\d.]+) MB", warning.message))
    assert in_file == pytest.approx((1036 * 144 + 8 * 210 + 256 * 110 + 260 * 176) / 1e6, rel=0.01)
    assert in_memory == pytest.approx((256 * 272 + 1048 * 208 + 256 * 144) / 1e6, rel=0.06)


def test_a_file_that_is_mostly_six_bits_takes_eight(load):
    _, held, errors = load("Q6_K")
    assert held.split() == ["int8"] * 6
    assert max(errors.values()) < 0.008


@pytest.mark.parametrize(
    ("kind", "option", "formats", "most"),
    [
        ("Q8_0", {"quant_type": "weight_only_int4"}, "int4 " * 4 + "int6 " * 2, 0.1),
        ("Q4_K", {"quant_type": "weight_only_int8"}, "int8 " * 6, 0.008),
        ("Q4_0", {"quant_type": "weight_only_int8"}, "int8 " * 6, 0),
        ("Q1_0", {"quant_type": "weight_only_int4"}, "int4 " * 6, 0),
        ("Q4_K", {"dtype": "float32"}, "float32 " * 6, 0),
        ("Q8_0", {"dtype": "float16"}, "float16 " * 6, 3e-4),
    ],
)
def test_a_type_from_the_user_takes_effect(load, caplog, kind, option, formats, most):
    model, held, errors = load(kind, **option)
    assert (held, [model.storage]) == (formats.strip(), list(option.values()))
    assert max(errors.values()) <= most
    assert model.cache_shapes(16)[0].dtype == option.get("dtype", "float16")
    assert not caplog.records


@pytest.mark.parametrize(("kind", "bits"), [("Q8_0", 8), ("Q4_0", 4)])
def test_a_quant_type_leaves_a_file_alone_that_is_already_so(load, kind, bits):
    _, held, errors = load(kind, {"lm_head": "float16"}, quant_type=f"weight_only_int{bits}")
    assert held == load(kind, {"lm_head": "float16"})[1]
    assert not any(errors.values())


@pytest.mark.parametrize(
    ("claim", "pattern"),
    [({"num_hidden_layers": 4096}, r"layers\.1\."), ({"vocab_size": 2**24}, "embed_tokens.*16777216")],
)
def test_huge_claims_are_refused_before_anything_is_read_or_allocated(floats, monkeypatch, claim, pattern):
    ops = load_ops(1)
    monkeypatch.setattr(type(ops), "new_matrices", None)
    monkeypatch.setattr(floats.weights, "read", None)
    with refused(pattern):
        Decoder(replace(floats, config=floats.config | claim), ops)
