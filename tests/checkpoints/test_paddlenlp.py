import pickle
import random
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from predictor import PredictorArgument, create_predictor
from predictor.checkpoints import files, paddlenlp, paddlenlp_package
from predictor.model_loader.families import record
from predictor.model_loader.loading import open_checkpoint, open_target
from tests.checkpoints.faults import refused
from tests.checkpoints.paddlenlp_files import change_config, write_paddlenlp_model

LAYOUTS = [
    {},
    {"shards": 3, "fused": True, "dtype": "bfloat16", "tie_word_embeddings": True},
    {"kind": "safetensors", "fused": True, "dtype": "bfloat16", "prefix": "qwen2"},
    {"kind": "safetensors", "shards": 2, "dtype": "float16", "prefix": "mistral", "vocab_size": 64},
]


def answer(folder):
    arguments = PredictorArgument(model_name_or_path=str(folder), max_length=8, num_threads=1, seed=0)
    (result,) = create_predictor(arguments).generate(["abc"], ignore_eos=True)
    return result.token_ids, result.logprobs


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_rows_read_as_in_transformers_layout(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(paddlenlp, "_BAND_BYTES", 5000)
    original = write_paddlenlp_model(tmp_path, **layout)
    weights, rng = open_checkpoint(str(tmp_path)).weights, random.Random(0)
    for name, array in original.items():
        assert name in weights
        assert (weights.shape(name), weights.dtype(name)) == (array.shape, array.dtype.name)
        assert weights.read_blocks(name).tobytes() == array.tobytes()
        for start, stop in [(3, 3), *(sorted(rng.sample(range(len(array) + 9), 2)) for _ in range(3))]:
            rows = weights.read(name, start, stop)
            assert rows.flags.c_contiguous
            assert np.array_equal(rows, array[start:stop])


def test_the_answer_is_that_of_the_same_weights_in_transformers_layout(tmp_path, tiny_model):
    write_paddlenlp_model(tmp_path, shards=2, fused=True)
    assert answer(tmp_path) == answer(tiny_model)


def test_reading_holds_a_few_bands_whatever_the_size_of_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(paddlenlp, "_BAND_BYTES", 2**17)
    original = write_paddlenlp_model(tmp_path, fused=True, intermediate_size=8192, num_hidden_layers=1)
    tracemalloc.start()
    weights = open_checkpoint(str(tmp_path)).weights
    for name, array in original.items():
        step = max(2**14 * len(array) // array.size, 1)
        assert sum(len(weights.read(name, row, row + step)) for row in range(0, len(array), step)) == len(
            array
        )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20 < (tmp_path / files.PDPARAMS).stat().st_size / 5


def test_quirks_of_its_configs(tmp_path):
    write_paddlenlp_model(tmp_path)
    off = {"weight_quantize_algo": None, "quant_type": None, "weight_blocksize": 64}
    change_config(
        tmp_path, architectures=["LlamaForCausalLMPipe"], quantization_config=off, tie_word_embeddings=True
    )
    assert not record(open_target(str(tmp_path)).config).config.tied_embeddings  # it has an output layer
    change_config(tmp_path, quantization_config=off | {"weight_quantize_algo": "nf4"})
    with refused("quantization_config"):
        open_target(str(tmp_path))


def test_the_fingerprint_follows_the_weights_and_not_the_folder(tmp_path):
    for name, seed in [("a", 0), ("b", 0), ("c", 1)]:
        write_paddlenlp_model(tmp_path / name, seed=seed)
    a, b, c = (open_checkpoint(str(tmp_path / name)).fingerprint() for name in "abc")
    assert a == b != c


@pytest.mark.parametrize("kind", ["pdparams", "safetensors"])
@pytest.mark.parametrize("number", [1, 2])
def test_a_damaged_or_missing_shard_is_named(tmp_path, kind, number):
    write_paddlenlp_model(tmp_path, kind=kind, shards=2)
    (shard,) = tmp_path.glob(f"*{number}-of-00002.{kind}")
    shard.write_bytes(shard.read_bytes()[:-99])
    with refused(f"{shard.name} is truncated"):
        open_checkpoint(str(tmp_path))
    shard.write_text("version https://git-lfs.github.com/spec/v1\n")
    with refused(f"{shard.name} is a Git LFS pointer"):
        open_checkpoint(str(tmp_path))
    shard.unlink()
    with refused(f"{shard.name} is missing"):
        open_checkpoint(str(tmp_path))


@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        ({"intermediate_size": 128}, r"gate_proj.weight .* has shape \[160, 64\]"),
        ({"num_key_value_heads": 4}, "128 outputs, which do not divide"),
        ({"num_hidden_layers": 3}, "have no tensor model.layers.2"),
    ],
)
def test_weights_that_do_not_fit_the_config_are_refused(tmp_path, changes, pattern):
    write_paddlenlp_model(tmp_path, fused=True)
    change_config(tmp_path, **changes)
    with refused(pattern):
        answer(tmp_path)


def test_weights_that_are_not_floats_are_refused(tmp_path):
    write_paddlenlp_model(tmp_path)
    (tmp_path / files.PDPARAMS).write_bytes(pickle.dumps({"llama.norm.weight": np.ones(4, np.int8)}, 4))
    with refused("stored as int8"):
        open_checkpoint(str(tmp_path)).weights.read("model.norm.weight")
    save_file({"llama.norm.weight": np.ones(4, ml_dtypes.float8_e5m2)}, tmp_path / files.WEIGHTS)
    with refused("stored as F8_E5M2"):
        open_checkpoint(str(tmp_path))


def test_weights_split_for_parallel_training_are_named(tmp_path):
    write_paddlenlp_model(tmp_path)
    (tmp_path / files.PDPARAMS).rename(tmp_path / "model_state.tp00.pdparams")
    with refused("split for parallel training"):
        open_checkpoint(str(tmp_path))


@pytest.mark.parametrize(
    ("architecture", "pattern"),
    [
        ("GemmaForCausalLM", "GemmaForCausalLM.*pip install .*paddlenlp"),
        ("ErnieForMaskedLM", "'ErnieForMaskedLM'.* is not supported.*with the paddlenlp extra.*Bloom"),
    ],
)
def test_without_the_extra_another_architecture_names_it(tmp_path, monkeypatch, architecture, pattern):
    monkeypatch.setattr(paddlenlp_package, "is_installed", lambda: False)
    write_paddlenlp_model(tmp_path, architectures=[architecture], model_type=None)
    with refused(pattern):
        open_target(str(tmp_path))
