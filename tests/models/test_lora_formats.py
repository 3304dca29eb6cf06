"""PEFT adapters, rewritten as GGUF files and in PaddleNLP's layout."""

import json

import gguf
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from predictor.evaluation.internals import engine_of
from predictor.evaluation.passes import forced_logits
from predictor.ops.framework import paddle
from tests.checkpoints.faults import refused
from tests.gguf_model import needs_llama_cpp, run_llama_cpp, write_gguf
from tests.models.adapters import (
    CONFIG,
    PROJECTIONS,
    TABLES,
    WEIGHTS,
    change_settings,
    load_with_peft,
    run,
    save_adapter,
)
from tests.models.saved import distance
from tests.scripted import load
from tests.tiny_model import write_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def write_gguf_adapter(path, adapter, architecture, head_dim, **metadata):
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in ({"general.type": "adapter", "adapter.type": "lora"} | metadata).items():
        writer.add_string(key, value)
    writer.add_float32("adapter.lora.alpha", 6)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 3)
    for key, value in load_file(adapter / WEIGHTS).items():
        module, found, half = key.removeprefix("base_model.model.").partition(".lora_")
        if architecture == "llama" and half == "B.weight" and module.endswith(("q_proj", "k_proj")):
            value = value.reshape(-1, 2, head_dim // 2, 4).swapaxes(1, 2).reshape(-1, 4)
        if found:
            name = f"{names.get_name(module)}.weight.lora_{'a' if 'A' in half else 'b'}"
            writer.add_tensor(name, np.ascontiguousarray(value.T if half == "embedding_A" else value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize(("kind", "head_dim"), [("llama", 16), ("qwen3", 32)])
def test_a_gguf_adapter_equals_its_peft_original(bases, tmp_path, kind, head_dim):
    adapter = save_adapter(tmp_path, bases[kind], target_modules=PROJECTIONS + TABLES)
    file = write_gguf_adapter(tmp_path / "adapter.gguf", adapter, kind, head_dim)
    assert run(bases[kind], file) == run(bases[kind], adapter)


@pytest.mark.parametrize(
    ("architecture", "metadata", "pattern"),
    [
        ("qwen2", {}, "another base.*qwen2"),
        ("llama", {"general.type": "model"}, "not an adapter"),
        ("llama", {"adapter.type": "control_vector"}, "control_vector"),
        ("llama", {"adapter.alora.invocation_tokens": "1"}, "alora"),
    ],
)
def test_other_gguf_files_are_refused(base, adapter, tmp_path, architecture, metadata, pattern):
    with refused(pattern):
        run(base, write_gguf_adapter(tmp_path / "adapter.gguf", adapter, architecture, 16, **metadata))


@needs_llama_cpp
def test_a_gguf_adapter_gives_the_logits_of_llama_cpp(tiny_model, tmp_path):
    adapter = save_adapter(tmp_path, tiny_model, target_modules=PROJECTIONS + TABLES)
    file = write_gguf_adapter(tmp_path / "adapter.gguf", adapter, "llama", 16)
    model, prompt = write_gguf(tmp_path / "base.gguf", tiny_model), "the cat sat on the mat"
    flags = ["-t", 1, "-c", 256, "-fa", "off", "-ctk", "f32", "-ctv", "f32", "--no-warmup", "--save-logits"]
    run_llama_cpp("debug", "-m", model, "--lora", file, "-p", prompt, *flags, "--logits-output-dir", tmp_path)
    runner = engine_of(load(model, lora_path=file)).runner
    ours = list(forced_logits(runner, list(prompt.encode()), 1))[-1][1].numpy()[-1]
    np.testing.assert_allclose(ours, np.fromfile(tmp_path / "llamacpp-base.bin", np.float32), atol=1e-3)


def test_a_mistral_adapter_fits_a_gguf_base_that_calls_itself_llama(tmp_path):
    named = {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "rms_norm_eps": 2**-16}
    folder = write_tiny_model(tmp_path / "base", **named)
    adapter = save_adapter(tmp_path / "adapter", folder)
    assert run(write_gguf(tmp_path / "base.gguf", folder), adapter) == run(folder, adapter)


def write_paddlenlp(folder, tensors, **settings):
    folder.mkdir()
    (folder / "lora_config.json").write_text(json.dumps({"r": 4, "lora_alpha": 6} | settings))
    paddle.save(tensors, str(folder / "lora_model_state.pdparams"))
    return folder


def test_a_fused_paddlenlp_adapter_equals_peft_with_shared_inputs(base, own_copy, tmp_path):
    theirs = {k: v.astype(ml_dtypes.bfloat16) for k, v in load_file(own_copy / WEIGHTS).items()}
    fused, joins = {}, {"self_attn.qkv_proj": ("qkv", 2), "mlp.gate_up_fused_proj": (("gate", "up"), 1)}
    for layer in range(3):
        for module, (parts, groups) in joins.items():
            keys = [f"base_model.model.model.layers.{layer}.{module.split('.')[0]}.{p}_proj" for p in parts]
            down = theirs[f"{keys[0]}.lora_A.weight"]
            theirs |= {f"{key}.lora_A.weight": down for key in keys}
            up = np.concatenate([theirs[f"{key}.lora_B.weight"].reshape(groups, -1, 4) for key in keys], 1)
            for half, value in (("A", down), ("B", up.reshape(-1, 4))):
                fused[f"llama.layers.{layer}.{module}.lora_{half}"] = value.T.copy().view(np.uint16)
    save_file({k: v for k, v in theirs.items() if not ("o_proj" in k or "down" in k)}, own_copy / WEIGHTS)
    change_settings(own_copy / CONFIG, target_modules=["q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"])
    folder = write_paddlenlp(tmp_path / "fused", fused)
    assert distance(load(base, lora_path=folder), load_with_peft(base, own_copy)) < 1e-4
    expected = run(base, folder)
    (folder / "lora_model_state.pdparams").unlink()
    with refused("has no lora_model_state"):
        run(base, folder)
    shards = {key: f"peft_model-0000{1 + index % 2}-of-00002.safetensors" for index, key in enumerate(fused)}
    for shard in set(shards.values()):
        save_file({key: fused[key] for key in fused if shards[key] == shard}, folder / shard)
    (folder / "peft_model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert run(base, folder) == expected


@pytest.mark.parametrize(
    ("prefix", "settings", "pattern"),
    [
        *(("llama", {key: True}, key) for key in ("pissa", "loraga", "use_mora", "lora_use_mixer")),
        ("llama", {"trainable_bias": "all"}, "trainable_bias"),
        ("llama", {"target_modules": [".*q_proj.*"]}, "another base.*1 layers"),
        ("qwen2", {}, "another base.*qwen2"),
    ],
)
def test_other_paddlenlp_adapters_are_refused(base, tmp_path, no_loading, prefix, settings, pattern):
    module, down = f"{prefix}.layers.0.self_attn.q_proj", np.ones((64, 4), np.float32)
    tensors = {f"{module}.lora_A": down, f"{module}.lora_B": down.T.copy()}
    with refused(pattern):
        run(base, write_paddlenlp(tmp_path / "other", tensors, **settings))
