import random
import struct
import sys
import tracemalloc

import gguf
import numpy as np
import pytest

from predictor.checkpoints.gguf import header as gguf_header
from predictor.checkpoints.gguf.file import GgufFile
from predictor.errors import PredictorError
from predictor.model_loader.families import record
from predictor.model_loader.loading import open_checkpoint
from predictor.model_loader.tensors import find_tensors
from predictor.text.loading import load_tokenizer
from tests.checkpoints.faults import refused
from tests.gguf_model import stored_as, write_file, write_gguf

WEIGHT = np.random.default_rng(0).standard_normal((6, 256), dtype=np.float32)
METADATA = {"text": "好\n", "count": 7, "below": -2, "ratio": 0.5, "flag": True, "nested": [["a"], ["b", ""]]}


@pytest.fixture
def path(tmp_path):
    return write_file(tmp_path / "a.gguf", METADATA, {"norm": WEIGHT[0], "w": stored_as(WEIGHT, "Q8_0")})


def overwrite(path, after, data, skip=0):
    """Replaces the bytes that follow the first `after`."""
    old = path.read_bytes()
    start = old.index(after) + len(after) + skip
    path.write_bytes(old[:start] + data + old[start + len(data) :])


def test_metadata_is_plain_python(path):
    file = GgufFile(path)
    assert file.metadata == {"general.architecture": "llama", **METADATA}
    assert [type(file.metadata[key]) for key in METADATA] == [type(value) for value in METADATA.values()]
    assert file.names == ["norm", "w"]
    np.testing.assert_array_equal(file.read("norm", 3, 9), WEIGHT[0, 3:9])


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q5_1", "Q4_K", "Q6_K", "IQ4_XS"])
def test_rows_equal_those_of_the_packages_reader(tmp_path, kind):
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    data = np.random.default_rng(1).integers(0, 120, (6, 256 // weights * size), dtype=np.uint8)
    path = write_file(tmp_path / "a.gguf", {}, {"first": WEIGHT[0, :3], "w": (data, kind)})
    file, tensor = GgufFile(path), gguf.GGUFReader(path).tensors[1]
    assert (file.kind("w"), file.shape("w")) == (kind, (6, 256))
    expected = gguf.dequantize(tensor.data, tensor.tensor_type)
    for start, stop in [(0, None), (2, 5), (4, 99), (3, 3), (9, 12)]:
        np.testing.assert_array_equal(file.read("w", start, stop).astype(np.float32), expected[start:stop])
        np.testing.assert_array_equal(file.read_blocks("w", start, stop), data[start:stop])


@pytest.mark.parametrize("weights", [64, 128])
def test_two_bit_blocks_of_either_length_are_told_apart(tmp_path, weights):
    """The package lacks the kind, so the tensor is written as bytes, and its header is then mended."""
    levels = np.random.default_rng(0).integers(-1, 3, (64, 256 // weights, weights))
    codes = ((levels + 1).reshape(64, -1, weights // 4, 4) << [0, 2, 4, 6]).sum(-1).astype(np.uint8)
    scales = np.arange(levels.size // weights, dtype="<f2").reshape(64, -1, 1)
    blocks = np.concatenate([scales.view(np.uint8), codes], -1).reshape(64, -1)
    path = write_file(tmp_path / "a.gguf", {}, {"ternary": blocks.view(np.int8), "after": WEIGHT})
    overwrite(path, b"ternary", struct.pack("<QQI", 256, 64, 42), skip=4)
    assert GgufFile(path).kind("ternary") == "Q2_0"
    np.testing.assert_array_equal(
        GgufFile(path).read("ternary", 3, 9), (levels * scales).reshape(64, -1)[3:9]
    )


def test_a_one_bit_block_is_a_scale_and_signs_from_the_lowest_bit(tmp_path):
    block = np.frombuffer(struct.pack("<e", 0.25) + b"\x05" + bytes(14) + b"\x80", np.uint8)
    row = GgufFile(write_file(tmp_path / "a.gguf", {}, {"w": (block[None], "Q1_0")})).read("w")[0]
    assert row.tolist() == [0.25 if index in (0, 2, 127) else -0.25 for index in range(128)]


def test_every_truncation_is_refused(path):
    whole = path.read_bytes()
    for size in [*range(400), len(whole) - 1]:
        path.write_bytes(whole[:size])
        with refused("is truncated or damaged"):
            GgufFile(path)


def test_a_file_that_shrinks_after_opening_is_refused(path):
    file = GgufFile(path)
    path.write_bytes(path.read_bytes()[:-100])
    with refused("cut short"):
        file.read("w")


@pytest.mark.parametrize(
    ("after", "skip", "data", "message"),
    [
        (b"", 0, b"<htm", "is not a GGUF file"),
        (b"", 0, b"version https://git-lfs", "Git LFS pointer"),
        (b"GGUF", 0, struct.pack("<I", 1), "GGUF version 1"),
        (b"GGUF", 0, struct.pack(">I", 3), "big-endian"),
        (b"GGUF", 4, struct.pack("<Q", 2**60), "over 65536 tensors"),
        (b"text", 4, struct.pack("<Q", 2**40), "past the end of the file"),
        (b"text", 0, struct.pack("<I", 99), "unknown type 99"),
        (b"nested", 8, struct.pack("<Q", 2**40), "over 4194304 values"),
        (b"nested", 4, struct.pack("<IQ", 9, 1) * 5, "nests lists"),
        (b"count", 16, b"count", "lists 'count' twice"),
        (b"norm", 0, struct.pack("<I", 9), "9 dimensions"),
        (b"norm", 4, struct.pack("<Q", 2**50), "misplaced"),
        (b"norm", 12, struct.pack("<I", 77), "'norm' .* tensor kind 77"),
        (b"\0w", 4, struct.pack("<Q", 250), r"Q8_0 with shape \[6, 250\]"),
        (b"\0w", 12, struct.pack("<Q", 2**50), "its tensors need"),
    ],
)
def test_a_bad_header_is_refused_before_anything_is_allocated(path, after, skip, data, message):
    overwrite(path, after, data, skip)
    tracemalloc.start()
    try:
        with refused(message):
            GgufFile(path)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_the_header_has_a_size_limit(path, monkeypatch):
    monkeypatch.setattr(gguf_header, "MAX_HEADER_BYTES", 100)
    with refused("runs past .* MiB"):
        GgufFile(path)


def test_a_mutated_model_opens_or_is_refused_in_one_line(tiny_model, tmp_path):
    path = write_gguf(tmp_path / "a.gguf", tiny_model, "Q4_0")
    whole, size, rng = path.read_bytes(), gguf_header.read_header(path).size, random.Random(0)
    messages = []
    for _ in range(600):
        data = bytearray(whole)
        # The token list fills the middle of the header.
        data[rng.choice([rng.randrange(800), rng.randrange(size), size - rng.randrange(2000)])] = rng.choice(
            [0, 1, 5, 6, 7, 8, 9, 10, 255, rng.randrange(256)]
        )
        path.write_bytes(data)
        try:
            checkpoint = open_checkpoint(str(path), record)
            find_tensors(checkpoint, record(checkpoint.config))
            checkpoint.weights.read("model.layers.1.self_attn.k_proj.weight")
            load_tokenizer(checkpoint).encode_prompt("hi there")
        except PredictorError as error:
            messages.append(str(error))
    assert 300 < len(messages) < 600
    assert not any("\n" in message for message in messages)


@pytest.fixture
def parts(tmp_path):
    write_file(tmp_path / "a.gguf", METADATA, dict(zip("xyz", WEIGHT, strict=False)), split_max_tensors=1)
    return sorted(tmp_path.iterdir())


def test_any_part_of_a_split_file_opens_the_whole(parts):
    assert parts[1].name == "a-00002-of-00003.gguf"
    for part in parts:
        file = GgufFile(part)
        assert file.metadata["count"] == 7
        np.testing.assert_array_equal([file.read(name) for name in "xyz"], WEIGHT[:3])


def test_a_missing_repeated_or_renamed_part_is_refused(parts):
    parts[2].write_bytes(parts[1].read_bytes())
    with refused("00003-of-00003.gguf .* not part 3 of 3"):
        GgufFile(parts[0])
    parts[2].unlink()
    with refused("a-00003-of-00003.gguf is missing"):
        GgufFile(parts[0])
    with refused("one of 3 parts, but its name"):
        GgufFile(parts[0].rename(parts[0].with_name("b.gguf")))


def test_the_fingerprint_of_a_large_file_samples_each_tensor(tmp_path):
    large, prints = np.zeros((2100, 1024), np.float32), set()
    for row in (None, 0, 1050, 2099):
        if row is not None:
            large[row] = 1
        prints.add(GgufFile(write_file(tmp_path / "a.gguf", {}, {"w": large})).fingerprint())
    assert len(prints) == 4


def test_without_the_package_the_install_command_is_given(path, monkeypatch):
    for name in ("header", "file", "config", "weights"):
        monkeypatch.delitem(sys.modules, f"predictor.checkpoints.gguf.{name}", raising=False)
    monkeypatch.setitem(sys.modules, "gguf.constants", None)
    with refused("pip install .*gguf"):
        open_checkpoint(str(path))
