"""Loading a checkpoint that stores GGUF blocks. The `gguf` package encodes and decodes them."""

import logging
import re
from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType
from gguf.quants import quantize

from benchmarks.cuda.check_products import random_blocks
from predictor.model_loader import matrices
from predictor.model_loader.decoder import Decoder
from predictor.model_loader.families import record
from predictor.model_loader.loading import open_checkpoint
from predictor.ops.blocks import decode
from predictor.ops.formats import BLOCK_FORMATS
from predictor.ops.loading import load_ops
from predictor.state.batch import Feed, flatten
from tests.checkpoints.faults import refused
from tests.tiny_model import write_tiny_model

SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 32, "num_key_value_heads": 1}  # keys and values start inside a panel


def encode(rows, kind):
    """Blocks and their values. Kinds that the package cannot write get random codes."""
    if kind in ("Q8_0", "Q4_0", "Q5_0", "TQ2_0"):
        blocks = quantize(rows, GGMLQuantizationType[kind])
    else:
        blocks = random_blocks(0, BLOCK_FORMATS[kind], *rows.shape, spread=0.05)
    return blocks, decode(blocks, kind)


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
        asked, errors = options.get("dtype") or options.get("quant_type"), {}
        graph = record(floats.config).graph.split(lambda name: asked or source.dtype(f"{name}.weight"))
        held = [*(product.matrix for product in model.products), model.embedding]
        for matrix, joined in zip(held, [*graph.products, *graph.tables], strict=True):
            rows = model.ops.embed(range(matrix.outputs), matrix).numpy()
            if joined.gate:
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
        ("Q4_K", {"v_proj": "Q6_K", "lm_head": "Q6_K"}, "Q4_K Q6_K Q4_K Q4_K Q4_K Q6_K Q4_K", "Q4_K + Q6_K"),
        (
            "Q4_0",
            {"v_proj": "Q8_0", "up_proj": "Q1_0"},
            "int4 int8 int4 int4 int1 int4 int4 int4",
            "Q4_0 + Q1_0 + Q8_0",
        ),
        ("Q1_0", {"up_proj": "Q8_0"}, "int1 int1 int1 int8 int1 int1 int1", "Q1_0 + Q8_0"),
        ("Q8_0", {"k_proj": "float16"}, "int8 float16 " + "int8 " * 6, "Q8_0 + float16"),
        ("float16", {"lm_head": "float32"}, "float16 " * 4 + "float32 float16", "float16 + float32"),
    ],
)
def test_kinds_with_a_kernel_keep_every_value(load, caplog, kind, others, formats, storage):
    model, held, errors = load(kind, others)
    assert (held, model.storage, model.cache_shapes(16)[0].dtype) == (formats.strip(), storage, "float16")
    assert not any(errors.values())
    assert not caplog.records


def test_other_kinds_are_converted_and_one_line_says_so(load, caplog):
    model, held, errors = load("Q5_0", {"down_proj": "TQ2_0"})
    assert (held, model.storage) == ("Q5_0 Q5_0 Q5_0 int8 Q5_0 Q5_0", "Q5_0 + TQ2_0 as int8")
    assert errors.pop("down_proj") < 0.001
    assert not any(errors.values())
    (warning,) = caplog.records
    assert (warning.name, warning.levelno) == ("predictor", logging.WARNING)
    assert "converting TQ2_0 to int8" in warning.message
    sizes = [float(size) for size in re.findall(r"([\d.]+) MB", warning.message)]
    assert sizes == pytest.approx([256 * 272 / 1e6, 256 * 66 / 1e6], rel=0.01)


@pytest.mark.parametrize("others", [{"k_proj": "float32"}, {"up_proj": "float32"}])
def test_a_matrix_that_is_held_apart_gives_the_logits_of_a_whole_one(floats, others):
    source, ops = BlockSource(floats.weights, "float16", others), load_ops(1)
    apart, whole = (Decoder(replace(floats, weights=source), ops, dtype) for dtype in (None, "float32"))
    assert len(apart.products) > len(whole.products)

    def logits(model):
        caches = [ops.new_cache(shape, 1) for shape in whole.cache_shapes(16)]
        return model.forward(flatten([Feed([1, 2, 3], 0, [0])], ops), caches, ())[0].numpy()

    np.testing.assert_allclose(logits(apart), logits(whole), atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "option", "formats", "most"),
    [
        ("Q8_0", {"quant_type": "weight_only_int4"}, "int4 " * 4 + "int6 " * 2, 0.1),
        ("Q4_K", {"quant_type": "weight_only_int8"}, "int8 " * 6, 0.008),
        ("Q4_0", {"quant_type": "weight_only_int8"}, "int8 " * 6, 0),
        ("Q1_0", {"quant_type": "weight_only_int4"}, "int4 " * 6, 0),
        ("Q2_0", {"quant_type": "weight_only_int4"}, "int4 " * 6, 0),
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
