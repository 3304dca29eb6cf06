"""Where the settings are found, and what is refused before any weights are downloaded."""

import json

import numpy as np
import pytest

from predictor.model_loader.loading import open_target
from tests.checkpoints.faults import refused
from tests.checkpoints.test_hub import NAME, downloaded, hub  # noqa: F401
from tests.quantized.files import AWQ, FP8, GPTQ, change_config, compressed, write_pair

QUERY = "model.layers.0.self_attn.q_proj.weight"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "quant_method to 'bitsandbytes'"),
        ({"bits": 4}, "no quant_method"),
        ("awq", "must be an object"),
        (AWQ | {"version": "GEMV"}, "version to 'gemv'"),
        (AWQ | {"backend": "llm-awq"}, "backend to 'llm-awq'"),
        (AWQ | {"bits": 8}, "bits to 8"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format to 'marlin'"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ | {"rotation": "hadamard"}, "rotation to 'hadamard'"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype to 'int16'"),
        (GPTQ | {"dynamic": {".*": {"bits": 5}}}, "bits to 5"),
        (GPTQ | {"dynamic": {".*": 5}}, "must be an object"),
        (GPTQ | {"group_size": 0}, "'group_size' .* is 0"),
        (FP8 | {"weight_block_size": [128]}, "two positive whole numbers"),
        (FP8 | {"weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        (FP8 | {"expert_dtype": "fp4"}, "expert_dtype to 'fp4'"),
        (compressed() | {"format": "nvfp4-pack-quantized"}, "format to 'nvfp4-pack-quantized'"),
        (compressed() | {"format": "dense"}, "format to 'dense'"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (compressed(type="float"), "num_bits to 4"),
        (compressed(strategy="tensor_group"), "strategy to 'tensor_group'"),
    ],
)
def test_other_kinds_are_refused_from_the_config_alone(tiny_model, tmp_path, config, message):
    (tmp_path / "config.json").write_bytes((tiny_model / "config.json").read_bytes())
    change_config(tmp_path, quantization_config=config)
    with refused(message):
        open_target(str(tmp_path))


@pytest.mark.parametrize(
    ("file", "layout", "settings"),
    [
        ("quantize_config.json", "gptq", {"bits": 4, "group_size": 32, "desc_act": False}),
        ("quant_config.json", "awq", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
    ],
)
def test_settings_beside_the_config_are_fetched_once(hub, tmp_path, file, layout, settings):  # noqa: F811
    hub.folder, twin = write_pair(tmp_path, None, {"proj": {"layout": layout}})
    (hub.folder / file).write_text(json.dumps(settings))
    assert np.array_equal(open_target(NAME).weights.read(QUERY), open_target(str(twin)).weights.read(QUERY))
    hub.requests.clear()
    assert open_target(NAME).weights.dtype(QUERY) == "uint4_32"
    assert hub.requests == []


def test_settings_beside_the_config_are_refused_before_the_weights(hub):  # noqa: F811
    (hub.folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "is_marlin_format": True}))
    for _ in range(2):
        with refused("is_marlin_format"):
            open_target(NAME)
    assert downloaded(hub) == {"config.json", "quantize_config.json"}


def test_an_index_is_checked_by_its_unquantized_names(hub, tmp_path):  # noqa: F811
    hub.folder, _ = write_pair(tmp_path, GPTQ, {"proj": {"layout": "gptq"}})
    shard = (hub.folder / "model.safetensors").rename(hub.folder / "1.safetensors").name
    names = [f"model.layers.{n}.mlp.up_proj.{end}" for n in (1, 2) for end in ("qweight", "scales", "bias")]
    index = {"weight_map": dict.fromkeys(names, shard)}
    (hub.folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with refused("'model.layers.2.mlp.up_proj.weight', which config.json has no place for"):
        open_target(NAME)
    assert shard not in downloaded(hub)


def test_a_folder_s_settings_count_in_its_fingerprint(tmp_path):
    folder, _ = write_pair(tmp_path, None, {"proj": {"layout": "gptq"}})
    fingerprints = set()
    for format in ("gptq", "gptq_v2"):
        (folder / "quantize_config.json").write_text(json.dumps(GPTQ | {"checkpoint_format": format}))
        fingerprints.add(open_target(str(folder)).fingerprint())
    assert len(fingerprints) == 2
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-32g.safetensors")
    with refused("'gptq_model-4bit-32g.safetensors'; in a local copy, rename"):
        open_target(str(folder))


def test_compressed_tensors_older_key_is_read(tmp_path):
    folder, _ = write_pair(tmp_path, None, {"proj": {"layout": "packed"}})
    change_config(folder, compression_config=compressed())
    assert open_target(str(folder)).weights.dtype(QUERY) == "uint4_32"
