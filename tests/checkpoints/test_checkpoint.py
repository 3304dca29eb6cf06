import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from predictor.checkpoints import files
from predictor.model_loader.families import record
from predictor.model_loader.loading import open_checkpoint
from tests.checkpoints.faults import refused
from tests.tiny_model import write_tiny_model

EMBEDDING = "model.embed_tokens.weight"
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


@pytest.fixture
def folder(tmp_path):
    return write_tiny_model(tmp_path / "model")


@pytest.mark.parametrize(("dtype", "shards"), [("float32", 1), ("bfloat16", 3), ("float16", 2)])
def test_weights_equal_those_that_transformers_loads(tmp_path, dtype, shards):
    from transformers import AutoModelForCausalLM

    write_tiny_model(tmp_path, dtype=dtype, shards=shards, head_dim=8, vocab_size=300)
    weights = open_checkpoint(str(tmp_path)).weights
    for name, expected in AutoModelForCausalLM.from_pretrained(tmp_path).state_dict().items():
        assert name in weights
        assert weights.shape(name) == tuple(expected.shape)
        assert weights.dtype(name) == weights.read(name).dtype.name == dtype
        np.testing.assert_array_equal(weights.read(name).astype(np.float32), expected.float().numpy())


@pytest.mark.parametrize("tied", [False, True])
def test_the_tiny_model_has_spread_logits_that_depend_on_context(tmp_path, tied):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(write_tiny_model(tmp_path, tie_word_embeddings=tied))
    with torch.no_grad():
        logits = model(torch.tensor([[*b"one text."], [*b"another.."]])).logits[:, -1]
    assert 1.5 < logits.std() < 2.5
    assert (logits[0] - logits[1]).std() > 1


@pytest.mark.parametrize(("start", "stop"), [(0, 7), (5, None), (250, 9999), (9, 9), (9999, None)])
def test_rows_are_sliced_as_in_numpy(folder, start, stop):
    rows = open_checkpoint(str(folder)).weights.read(EMBEDDING, start, stop)
    assert rows.flags.c_contiguous
    np.testing.assert_array_equal(rows, load_file(folder / files.WEIGHTS)[EMBEDDING][start:stop], strict=True)


def test_a_tensor_that_is_absent_or_of_another_kind_is_refused_when_asked_for(folder):
    save_file({"ints": np.zeros(4, np.int8), "scalar": np.array(1, np.float32)}, folder / files.WEIGHTS)
    weights = open_checkpoint(str(folder)).weights
    assert EMBEDDING not in weights
    for name, pattern in [(EMBEDDING, "no tensor model"), ("ints", "stored as int8"), ("scalar", "single")]:
        with refused(pattern):
            weights.read(name)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_reading_in_slices_does_not_keep_the_file_resident(folder):
    save_file({"big": np.ones((96, 2**18), np.float32)}, folder / files.WEIGHTS)  # 1 MiB a row
    script = f"""
import re, sys
from predictor.model_loader.loading import open_checkpoint
peak = lambda: int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) >> 10
weights = open_checkpoint({str(folder)!r}).weights
before = peak()
for row in range(0, 96, 8):
    weights.read("big", row, row + 8)
print(peak() - before, "huggingface_hub" in sys.modules)
"""
    growth, hub_imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert int(growth) < 60
    assert hub_imported == "False"


@pytest.mark.parametrize(
    ("in_config", "in_generation", "expected"),
    [(1, [2, 3], {2, 3}), (1, [], {1}), ([0, 1], None, {0, 1}), (None, 0, {0}), (-1, None, set())],
)
def test_end_tokens_come_from_the_generation_config_first(tmp_path, in_config, in_generation, expected):
    write_tiny_model(tmp_path, eos_token_id=in_config)
    (tmp_path / files.GENERATION_CONFIG).unlink()
    if in_generation is not None:
        (tmp_path / files.GENERATION_CONFIG).write_text(json.dumps({"eos_token_id": in_generation}))
    assert open_checkpoint(str(tmp_path)).end_token_ids == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_a_windows_editor_reads_the_same(folder, encoding):
    text = (folder / files.CONFIG).read_text()
    (folder / files.CONFIG).write_text(text, encoding=encoding, newline="\r\n")
    assert open_checkpoint(str(folder)).config == json.loads(text)


def test_the_home_folder_is_expanded(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder.parent))
    assert open_checkpoint("~/model").folder == folder


def test_the_config_is_checked_before_the_weights(tmp_path):
    (tmp_path / files.CONFIG).write_text('{"model_type": "mamba"}')
    with refused("mamba"):
        open_checkpoint(str(tmp_path), record)


def test_the_fingerprint_follows_content_and_not_place_or_time(folder, tmp_path):
    def fingerprint(path):
        return open_checkpoint(str(path)).fingerprint()

    copy = Path(shutil.copytree(folder, tmp_path / "copy"))
    os.utime(copy / files.WEIGHTS, (1, 1))
    seen = [fingerprint(folder)]
    assert fingerprint(copy) == seen[0]
    for name in (files.CONFIG, files.GENERATION_CONFIG, files.TOKENIZER, files.JINJA_TEMPLATE):
        with (copy / name).open("a") as file:
            file.write(" ")
        seen.append(fingerprint(copy))
    seen.append(fingerprint(write_tiny_model(tmp_path / "other", seed=1)))
    assert len(set(seen)) == len(seen)


def test_the_fingerprint_samples_every_tensor_of_a_large_file(folder):
    tensors = {name: np.zeros(2**20, np.float32) for name in "abc"}
    seen = set()
    for name, index in [("a", 0), ("b", 0), ("b", 2**19), ("b", -1), ("c", -1)]:
        tensors[name][index] = 1
        save_file(tensors, folder / files.WEIGHTS, metadata={"format": "pt"})
        seen.add(open_checkpoint(str(folder)).fingerprint())
    assert len(seen) == 5


@pytest.mark.parametrize(
    ("name", "content", "pattern"),
    [
        (files.CONFIG, None, "has no config.json"),
        (files.CONFIG, '{"a": ', "config.json is not valid JSON"),
        pytest.param(files.CONFIG, "[" * 100_000, "not valid JSON", id="nested"),
        (files.CONFIG, "[]", "does not hold a JSON object"),
        (files.CONFIG, "\xff\xff", "not valid UTF-8"),
        (files.GENERATION_CONFIG, '{"eos_token_id": "</s>"}', "eos_token_id in .*generation_config"),
        (files.TOKENIZER, None, "has no tokenizer.json"),
        (files.WEIGHTS, None, "has no model.safetensors"),
        (files.WEIGHTS, "", "truncated or damaged"),
        (files.WEIGHTS, "\xff" * 64, "truncated or damaged"),
        (files.WEIGHTS, LFS_POINTER, "Git LFS pointer.*git lfs pull"),
    ],
)
def test_a_missing_or_damaged_file_is_named(folder, name, content, pattern):
    (folder / name).unlink()
    if content is not None:
        (folder / name).write_text(content, encoding="latin-1")
    with refused(pattern):
        open_checkpoint(str(folder))


def test_a_truncated_or_missing_shard_is_named(tmp_path):
    shard = write_tiny_model(tmp_path, shards=2) / "model-00002-of-00002.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1])
    with refused(f"{shard.name} is truncated"):
        open_checkpoint(str(tmp_path))
    shard.unlink()
    with refused(f"{shard.name} is missing"):
        open_checkpoint(str(tmp_path))


@pytest.mark.parametrize("weight_map", [None, {"a": "../model.safetensors"}, {"a": "model.bin"}, {"a": 1}])
def test_an_index_may_list_only_safetensors_files_beside_it(tmp_path, weight_map):
    write_tiny_model(tmp_path, shards=2)
    (tmp_path / files.WEIGHTS_INDEX).write_text(json.dumps({"weight_map": weight_map}))
    with refused(r"no weight_map|not a safetensors file beside it"):
        open_checkpoint(str(tmp_path))


@pytest.mark.parametrize(
    ("name", "pattern"),
    [("pytorch_model.bin", "only .bin weights"), ("model.gguf", "only GGUF weights.* as in /.*/model.gguf$")],
)
def test_other_weight_formats_are_named(folder, name, pattern):
    (folder / files.WEIGHTS).rename(folder / name)
    with refused(pattern):
        open_checkpoint(str(folder))


def test_a_path_that_is_not_a_folder_is_refused(folder):
    for name, pattern in [
        (folder / "absent", "does not exist"),
        ("./absent", "does not exist"),
        (folder / files.WEIGHTS, "is a file, but not GGUF; give the folder"),
        ("", "is empty"),
    ]:
        with refused(pattern):
            open_checkpoint(str(name))


def test_an_oversized_config_is_refused_unread(folder):
    os.truncate(folder / files.CONFIG, 2**28 + 1)
    with refused("over 256 MiB"):
        open_checkpoint(str(folder))


@pytest.mark.parametrize("name", ["adapter_config.json", "lora_config.json"])
def test_an_adapter_given_as_the_model_is_sent_to_lora_path(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with refused("is an adapter, not a model; give it as lora_path"):
        open_checkpoint(str(tmp_path))
