"""ERNIE 4.5 that transformers saved, rewritten as Baidu, ERNIEKit and PaddleFormers save it."""

import json
import pickle
import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from predictor.model_loader.loading import open_target
from tests.checkpoints.faults import refused
from tests.checkpoints.test_hub import NAME, hub  # noqa: F401
from tests.models.adapters import change_settings, random_halves, write_halves
from tests.models.logits import ours, theirs
from tests.reference import load_reference

DENSE, MOE = "ERNIE 4.5", "ERNIE 4.5 MoE"
FORMERS = {"paddleformers_version": "0.3.1"}
# ERNIEKit trains a dense model in the class for experts.
KIT_DENSE = FORMERS | {"model_type": "ernie4_5_moe", "architectures": ["Ernie4_5_MoeForCausalLMPipe"]}
KIT_DENSE |= {
    "moe_num_experts": None,
    "moe_intermediate_size": 0,
    "quantization_config": {"quant_type": None},
}
ROUTING = {
    "moe_gate": "top2_fused",
    "moe_capacity": [64, 64, 64],
    "moe_use_aux_free": True,
    "use_rmsnorm": True,
}


def fuse(tensors, groups, prefix="ernie"):
    """Matrices are [outputs, inputs] here."""
    tensors = dict(tensors)
    for name in [*tensors]:
        for fused, parts, runs in ("qkv", ("q", "k", "v"), groups), ("up_gate", ("gate", "up"), 1):
            if runs and f".{parts[0]}_proj." in name:
                each = [tensors.pop(name.replace(f".{parts[0]}_proj.", f".{part}_proj.")) for part in parts]
                joined = np.concatenate([own.reshape(runs, -1, *own.shape[1:]) for own in each], 1)
                tensors[name.replace(f".{parts[0]}_", f".{fused}_")] = joined.reshape(-1, *joined.shape[2:])
    return {re.sub(r"^model\.", f"{prefix}.", name): array for name, array in tensors.items()}


def convert(source, folder, groups=1, prefix="ernie", pickled=False, without=(), **settings):
    """`groups` is the runs of qkv_proj, or 0 for none. The config is as sparse as Baidu's own."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
    config["architectures"] = [config["architectures"][0].replace("5For", "5_For")]
    config = {key: config[key] for key in config if key not in ("transformers_version", *without)}
    (folder / "config.json").write_text(json.dumps(config | settings))
    tables = "embed_tokens|correction" + "|lm_head" * (prefix == "model")
    tensors = {
        name: np.ascontiguousarray(array if re.search(tables, name) else array.T)
        for name, array in fuse(load_file(folder / "model.safetensors"), groups, prefix).items()
    }
    for name in ("block.0.self_attn.qkv_proj", "emb_norm.0", "linear_proj.0"):
        tensors[f"{prefix}.mtp_{name}.weight"] = np.ones((64, 192), np.float32)
    (folder / "model.safetensors").unlink()
    if pickled:
        (folder / "model_state.pdparams").write_bytes(pickle.dumps(tensors, 4))
    else:
        save_file(tensors, folder / "model.safetensors", metadata={"format": "np"} if settings else None)
    return folder


@pytest.mark.parametrize(
    ("name", "changes", "layout"),
    [
        (DENSE, {}, {}),
        (DENSE, {}, KIT_DENSE | {"groups": 0, "pickled": True}),
        (DENSE, {"num_key_value_heads": 4}, {"groups": 4, "without": ["num_key_value_heads"]}),
        ("ERNIE 4.5, biases", {}, {"without": ["head_dim", "tie_word_embeddings"]}),
        ("ERNIE 4.5, biases", {}, FORMERS | {"groups": 2, "prefix": "model"}),
        (MOE, {}, ROUTING | {"num_nextn_predict_layers": 1}),
        (MOE, {"moe_num_shared_experts": 0}, {"without": ["moe_num_shared_experts"], "pickled": True}),
    ],
    ids=str,
)
def test_paddle_s_files_give_the_logits_of_transformers(variant, tmp_path, name, changes, layout):
    source = variant(name, **changes)
    expected = theirs(load_reference(source))
    np.testing.assert_allclose(ours(convert(source, tmp_path, **layout)), expected, atol=2e-4)


def test_the_hub_s_check_reads_erniekit_s_config_as_the_folder_s_does(variant, tmp_path, hub):  # noqa: F811
    hub.folder = convert(variant(DENSE), tmp_path / "model", **KIT_DENSE)
    assert np.array_equal(ours(NAME), ours(variant(DENSE)))


@pytest.mark.parametrize(("name", "module"), [(DENSE, "modeling_ernie4_5"), (MOE, "modeling_ernie4_5_moe")])
def test_baidu_s_first_pytorch_configs_have_its_defaults(variant, tmp_path, name, module):
    source = variant(name, **{"head_dim": 16} if name == DENSE else {"moe_num_shared_experts": 0})
    auto_map = {"AutoModelForCausalLM": f"{module}.Own"}
    convert(source, tmp_path, without=["head_dim", "moe_num_shared_experts"], auto_map=auto_map)
    shutil.copy(source / "model.safetensors", tmp_path)
    assert np.array_equal(ours(tmp_path), ours(source))


def test_routing_without_the_bias_or_without_renormalising(variant, tmp_path):
    reference, folder = load_reference(variant(MOE)), convert(variant(MOE), tmp_path, moe_use_aux_free=False)
    with refused("tensor 'ernie.layers.1.mlp.moe_statics.e_score_correction_bias'.* no place"):
        ours(folder)
    tensors = load_file(folder / "model.safetensors")
    save_file({key: tensors[key] for key in tensors if "correction" not in key}, folder / "model.safetensors")
    routers = [layer.mlp.gate for layer in reference.model.layers[1:]]
    for router in routers:
        router.moe_statics.e_score_correction_bias.data.zero_()
    np.testing.assert_allclose(ours(folder), theirs(reference), atol=2e-4)
    change_settings(folder / "config.json", moe_norm_gate_logits=False)
    for router in routers:
        router.norm_min = 1.0  # the least that it divides by, and the sum is never more
    np.testing.assert_allclose(ours(folder), theirs(reference), atol=2e-4)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("use_rmsnorm", False),
        ("compression_ratio", 2.0),
        ("scale_qk_coeff", 2.0),
        ("rope_3d", True),
        ("moe_gate_act", "sigmoid"),
        ("moe_group_experts", True),
        ("moe_use_token_type_bias", True),
        ("moe_num_experts", [5, 5]),
        ("quantization_config", {"dense_quant_type": "wint8", "quantization": "mix_quant"}),
    ],
)
def test_other_maths_is_refused_by_name(variant, tmp_path, key, value):
    with refused(key):
        open_target(str(convert(variant(MOE), tmp_path, **{key: value})))


def test_erniekit_s_adapter_equals_peft_s_with_shared_inputs(variant, tmp_path):
    halves = list(random_halves(variant(MOE), "_proj"))
    downs = {name: down for name, down, _ in halves}
    firsts = {name: re.sub(r"\.[kv]_", ".q_", name).replace(".up_", ".gate_") for name in downs}
    halves = [(name, downs[firsts[name]], up) for name, _, up in halves]
    expected = ours(variant(MOE), write_halves(tmp_path / "peft", halves, target_modules=".*"))
    tensors = fuse({f"{name}.lora_B": up for name, _, up in halves}, 1)
    for name in [*tensors]:
        first = name.replace("ernie.", "model.").replace("qkv_", "q_").replace("up_gate", "gate")
        tensors[name.replace("_B", "_A")] = downs[first.removesuffix(".lora_B")]
    tensors["ernie.mtp_block.0.self_attn.o_proj.lora_A"] = np.ones((4, 64), np.float32)
    save_file({name: own.T.copy() for name, own in tensors.items()}, tmp_path / "peft_model.safetensors")
    settings = {"r": 4, "lora_alpha": 6, "target_modules": [".*_proj.*"]}
    (tmp_path / "lora_config.json").write_text(json.dumps(settings))
    np.testing.assert_allclose(ours(convert(variant(MOE), tmp_path / "base"), tmp_path), expected, atol=2e-4)
    assert np.abs(ours(variant(MOE)) - expected).max() > 0.05
