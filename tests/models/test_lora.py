"""Adapters that `peft` saves, and the same adapters rewritten in the other formats."""

import copy
import json
import shutil

import gguf
import ml_dtypes
import numpy as np
import peft
import pytest
import torch
from safetensors.numpy import load_file, save_file

from predictor.models import decoder
from predictor.ops.framework import paddle
from tests.checkpoints.faults import refused
from tests.checkpoints.test_hub import NAME, downloaded, hub  # noqa: F401
from tests.models.saved import SAMPLED, distance, save_with_transformers
from tests.reference import load_reference
from tests.scripted import DRAFTERS, PROMPTS, TreeOracle, answers, load, load_drafting, total

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
TABLES = ["embed_tokens", "lm_head"]
BASES = {
    "llama": {"intermediate_size": 88},  # not a whole number of gate runs
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 32},
}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def save_adapter(folder, base, **settings):
    """A stand-in for training: whatever peft would train is moved at random."""
    torch.manual_seed(1)
    settings = {"r": 4, "lora_alpha": 6, "target_modules": PROJECTIONS} | copy.deepcopy(settings)
    model = peft.get_peft_model(load_reference(base), peft.LoraConfig(**settings))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.08 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return folder


def load_with_peft(base, adapter):
    return peft.PeftModel.from_pretrained(load_reference(base), adapter).eval()


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return {
        kind: save_with_transformers(tmp_path_factory.mktemp(kind), kind, **settings)
        for kind, settings in BASES.items()
    }


@pytest.fixture(scope="module")
def base(bases):
    return bases["llama"]


@pytest.fixture(scope="module")
def adapter(base, tmp_path_factory):
    return save_adapter(tmp_path_factory.mktemp("adapter"), base)


@pytest.fixture
def own_copy(adapter, tmp_path):
    return shutil.copytree(adapter, tmp_path / "copy")


def run(base, adapter, **options):
    return answers(load(base, lora_path=adapter, max_length=8, **SAMPLED, **options).generate(PROMPTS[:1]))


def change_settings(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"task_type": "CAUSAL_LM"}),
        ("qwen2", {"target_modules": ["q_proj", "v_proj"], "use_rslora": True, "r": 40}),
        ("qwen3", {"target_modules": ["k_proj", "up_proj"], "layers_to_transform": [0, 2]}),
        ("qwen3", {"target_modules": r".*\.1\.mlp\.(gate|down)_proj"}),
        (
            "llama",
            {"rank_pattern": {"k_proj": 7, r"^model.layers.1.*up_proj": 2}, "alpha_pattern": {"o_proj": 1}},
        ),
        ("llama", {"target_modules": TABLES}),
        ("qwen2", {"target_modules": ["q_proj", *TABLES]}),
        ("qwen2", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", {"modules_to_save": [*TABLES, "input_layernorm"]}),
        ("qwen2", {"modules_to_save": ["lm_head"]}),
        ("qwen2", {"modules_to_save": ["embed_tokens"]}),
        ("qwen2", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    ],
    ids=str,
)
def test_logits_equal_those_of_peft(bases, tmp_path, kind, settings):
    predictor = load(bases[kind], lora_path=save_adapter(tmp_path, bases[kind], **settings), max_length=8)
    assert distance(predictor, load_with_peft(bases[kind], tmp_path)) < 1e-4
    assert distance(predictor, load_reference(bases[kind])) > 0.05


def test_the_plain_ops_agree(base, tmp_path, monkeypatch):
    monkeypatch.setenv("PREDICTOR_KERNELS", "plain")
    save_adapter(tmp_path, base, target_modules=PROJECTIONS + TABLES)
    assert distance(load(base, lora_path=tmp_path, max_length=8), load_with_peft(base, tmp_path)) < 1e-4


def test_lora_scale_multiplies_the_change(base, adapter, own_copy):
    change_settings(own_copy / CONFIG, lora_alpha=-3)
    assert distance(load(base, lora_path=adapter, lora_scale=-0.5), load_with_peft(base, own_copy)) < 1e-4
    assert run(base, adapter, lora_scale=0) == run(base, None)


@pytest.mark.parametrize(("kind", "bits"), [("Q8_0", 8), ("Q4_0", 4)])
def test_a_quantized_base_agrees_with_peft_on_the_same_weights(bases, tmp_path, kind, bits):
    """The base's values fit the format exactly, so what is left is the rounding of activations."""
    rounded = shutil.copytree(bases["qwen3"], tmp_path / "base")
    weights, blocks = load_file(rounded / "model.safetensors"), gguf.GGMLQuantizationType[kind]
    weights |= {
        name: gguf.dequantize(gguf.quantize(weight, blocks), blocks)
        for name, weight in weights.items()
        if weight.ndim == 2
    }
    save_file(weights, rounded / "model.safetensors", metadata={"format": "pt"})
    adapter = save_adapter(tmp_path / "adapter", rounded, target_modules=PROJECTIONS + TABLES)
    predictor = load(rounded, lora_path=adapter, quant_type=f"weight_only_int{bits}")
    assert distance(predictor, load_with_peft(rounded, adapter), reduce=np.mean) < 0.04
    assert distance(predictor, load_reference(rounded), reduce=np.mean) > 0.4


@pytest.mark.parametrize("storage", [{"dtype": "bfloat16"}, {"quant_type": "weight_only_int4"}], ids=str)
def test_every_drafter_stays_bit_equal(base, tmp_path, storage):
    adapter = save_adapter(tmp_path, base, target_modules=PROJECTIONS + TABLES)
    shared = storage | {"lora_path": adapter, "temperature": 0, "ignore_eos": True}
    plain = load(base, **shared).generate(PROMPTS)
    shared |= {"batch_size": 3, "num_threads": 2, "prefill_chunk_size": 17}
    predictors = [
        load_drafting(base, name, base, "exact", speculate_draft_policy="fixed", **shared)
        for name in DRAFTERS
    ]
    for predictor in (*predictors, load(base, TreeOracle(PROMPTS, plain, 5, 4), "exact", **shared)):
        results = predictor.generate(PROMPTS)
        assert answers(results) == answers(plain)
        assert total(results, "drafted") > 0


def test_the_fingerprint_follows_the_content(base, adapter, own_copy):
    def identity(path):
        return load(base, lora_path=path).answer_identity()["lora_path"]

    assert identity(own_copy) == identity(adapter) is not None
    save_file({key: -value for key, value in load_file(adapter / WEIGHTS).items()}, own_copy / WEIGHTS)
    assert identity(own_copy) != identity(adapter)


def test_a_hub_name(base, adapter, hub):  # noqa: F811
    with refused(f"no {CONFIG}"):
        run(base, "someone/model")
    hub.folder = adapter
    assert run(base, NAME) == run(base, adapter)
    assert downloaded(hub) == {CONFIG, WEIGHTS}


def write_gguf(path, adapter, architecture, head_dim, **metadata):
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
    file = write_gguf(tmp_path / "adapter.gguf", adapter, kind, head_dim)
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
        run(base, write_gguf(tmp_path / "adapter.gguf", adapter, architecture, 16, **metadata))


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


@pytest.fixture
def no_loading(monkeypatch):
    monkeypatch.setattr(decoder, "load_weights", None)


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


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("use_dora", True),
        ("lora_bias", True),
        ("bias", "all"),
        ("peft_type", "IA3"),
        ("peft_type", "LOHA"),
        ("task_type", "SEQ_CLS"),
        ("init_lora_weights", "pissa_niter_4"),
        ("init_lora_weights", "olora"),
        ("lora_ga_config", {"direction": "ArB2r"}),
        ("alora_invocation_tokens", [5]),
        ("layer_replication", [[0, 2], [1, 3]]),
        ("trainable_token_indices", [5]),
        ("use_tomorrows_variant", True),
        ("rank_pattern", {"(.*)*x": 4}),
        ("alpha_pattern", {"[": 4}),
    ],
)
def test_other_maths_is_refused_by_name_before_the_base_loads(base, own_copy, no_loading, key, value):
    change_settings(own_copy / CONFIG, **{key: value})
    with refused(key):
        run(base, own_copy)


@pytest.mark.parametrize(
    ("kind", "settings", "pattern"),
    [
        ("llama", {"num_hidden_layers": 2}, r"changes model\.layers\.2"),
        ("llama", {"num_hidden_layers": 4}, "3 layers, and the model has 4"),
        ("llama", {"num_key_value_heads": 4}, r"k_proj.*\[32, 64\].*\[64, 64\]"),
        ("mistral", {}, "LlamaForCausalLM.*MistralForCausalLM"),
    ],
)
def test_an_adapter_for_another_base_is_refused(adapter, tmp_path, no_loading, kind, settings, pattern):
    other = save_with_transformers(tmp_path, kind, **BASES["llama"] | settings)
    with refused(f"another base.*{pattern}.*which it names"):
        run(other, adapter)


def edit(change):
    def apply(folder):
        tensors = load_file(folder / WEIGHTS)
        change(tensors, "base_model.model.model.layers.1.mlp.up_proj")
        save_file(tensors, folder / WEIGHTS)

    return apply


@pytest.mark.parametrize(
    ("damage", "pattern"),
    [
        (lambda folder: (folder / WEIGHTS).rename(folder / "adapter_model.bin"), "pickle.*save_pretrained"),
        (lambda folder: (folder / WEIGHTS).unlink(), "missing"),
        (lambda folder: (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-9]), "truncated"),
        (lambda folder: (folder / WEIGHTS).write_text("version https://git-lfs.github.com"), "LFS"),
        (lambda folder: (folder / CONFIG).unlink(), "not an adapter"),
        (shutil.rmtree, "does not exist"),
        (lambda folder: change_settings(folder / CONFIG, r=8), "rank 4.*8"),
        (lambda folder: change_settings(folder / CONFIG, lora_alpha="6"), "alpha"),
        (edit(lambda t, m: t.clear()), "no LoRA matrices"),
        (edit(lambda t, m: t.pop(f"{m}.lora_A.weight")), "only one"),
        (edit(lambda t, m: t.update({f"{m}.lora_A.weight": np.ones(4, np.float32)})), r"\[4\] and"),
        (edit(lambda t, m: t.update({f"{m}.lora_magnitude_vector": np.ones(4)})), "lora_magnitude_vector"),
        (edit(lambda t, m: t.update({f"{m}.bias": np.ones(88)})), "up_proj.bias"),
        (edit(lambda t, m: t.update({"base_model.model.lm_head.weight": np.ones((263, 64))})), "263, 64"),
        (edit(lambda t, m: t[f"{m}.lora_B.weight"].put(3, np.nan)), "NaN"),
    ],
)
def test_a_damaged_adapter_gets_one_line(base, own_copy, damage, pattern):
    damage(own_copy)
    with refused(pattern):
        run(base, own_copy)
