"""Whole models, against twins that hold the same values as floats."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from predictor.evaluation.internals import engine_of
from predictor.model_loader import matrices
from predictor.ops.program import Linear, Permute
from tests.checkpoints.faults import refused
from tests.quantized.files import AWQ, FP8, GPTQ, change_config, change_tensors, compressed, write_pair
from tests.scripted import PROMPTS, TreeOracle, answers, load, total

ROUNDING = 0.12  # of activations, and of converted weights, to 8 bits
SCATTERED = {"layout": "gptq", "order": 0}
# Queries share an order with keys but not with values, and the gate has none.
MIXED = {
    "0.self_attn.v_proj": SCATTERED | {"order": 1},
    "0.mlp.gate_proj": {"layout": "gptq"},
    "1.self_attn.k_proj": None,
    "1.mlp.down_proj": SCATTERED | {"bits": 8, "size": 64, "is_symmetric": True},
    "proj": SCATTERED,
}
DYNAMIC = GPTQ | {
    "dynamic": {r"-:.*1\.self_attn\.k_proj": {}, r".*1\.mlp\.down": {"bits": 8, "group_size": 64}}
}
MIXTRAL = {"model_type": "mixtral", "architectures": None, "num_local_experts": 2}


def with_biases(weights):
    random, stems = np.random.default_rng(0), ("q_proj.weight", "k_proj.weight", "v_proj.weight")
    own = {
        name.replace("weight", "bias"): len(rows) for name, rows in weights.items() if name.endswith(stems)
    }
    return weights | {name: random.standard_normal(size, np.float32) for name, size in own.items()}


def with_experts(weights):
    for layer in ("model.layers.0", "model.layers.1"):
        weights[f"{layer}.block_sparse_moe.gate.weight"] = weights["lm_head.weight"][:2].copy()
        for theirs, ours in {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}.items():
            own = weights.pop(f"{layer}.mlp.{ours}.weight")
            for expert in range(2):
                weights[f"{layer}.block_sparse_moe.experts.{expert}.{theirs}.weight"] = np.roll(
                    own, expert, 0
                )
    return weights


def fused(weights):
    for layer in ("model.layers.0", "model.layers.1"):
        for name, parts in {"self_attn.qkv": "qkv", "mlp.gate_up": ("gate", "up")}.items():
            own = [weights.pop(f"{layer}.{name.partition('.')[0]}.{part}_proj.weight") for part in parts]
            weights[f"{layer}.{name}_proj.weight"] = np.concatenate(own)
    return weights


def model_of(predictor):
    return engine_of(predictor).runner.model


def distance(ours, twin, reduce=np.median):
    """Between the log-probabilities of first tokens, which are drawn with the same noise."""
    prompts = [PROMPTS[2][:length] for length in range(1, 25)]
    settings = {"max_length": 1, "temperature": 2.0, "top_p": 1, "seed": 0}
    pairs = zip(ours.generate(prompts, **settings), twin.generate(prompts, **settings), strict=True)
    return reduce([abs(a.logprobs[0] - b.logprobs[0]) if a.token_ids == b.token_ids else 9 for a, b in pairs])


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    return write_pair(folder, DYNAMIC, MIXED, with_biases, model_type="qwen2", architectures=None)


@pytest.mark.parametrize(
    ("config", "schemes", "settings", "storage"),
    [
        (AWQ, {"proj": {"layout": "awq", "size": 128}}, {}, "uint4_128 + float32"),
        (
            AWQ,
            {"proj": {"layout": "awq", "size": 128}},
            {"change": fused, "model_type": "phi3", "architectures": None, "partial_rotary_factor": 0.5},
            "uint4_128 + float32",
        ),
        (
            GPTQ,
            {"proj|lm_head": SCATTERED},
            {"vocab_size": 264},
            "uint4_32 + float32 + scattered uint4_32 as int8",
        ),
        (GPTQ | {"group_size": 16}, {"proj": SCATTERED | {"size": 16}}, {}, "uint4 as int8 + float32"),
        (GPTQ, {r"proj|w\d": {"layout": "gptq"}}, MIXTRAL | {"change": with_experts}, "uint4_32 + float32"),
        (
            GPTQ,
            {r"proj|w\d": SCATTERED},
            MIXTRAL | {"change": with_experts},
            "scattered uint4_32 as int8 + uint4_32 + float32",
        ),
        (
            compressed(actorder="group", symmetric=False),
            {"proj": {"layout": "packed", "order": 0, "scale_type": ml_dtypes.bfloat16}},
            {},
            "uint4_32 + float32",
        ),
        (FP8, {"proj": {"layout": "fp8"}}, {}, "FP8 as int8 + float32"),
    ],
)
def test_a_model_agrees_with_its_twin(tmp_path, monkeypatch, caplog, config, schemes, settings, storage):
    monkeypatch.setattr(matrices, "SLAB_WEIGHTS", 96 * 128)
    folder, twin = write_pair(tmp_path, config, schemes, **settings)
    ours, twin = load(folder), load(twin)
    assert sorted(model_of(ours).storage.split(" + ")) == sorted(storage.split(" + "))
    assert ("converting" in caplog.text) == (" as " in storage)
    assert distance(ours, twin) < ROUNDING
    assert distance(load(folder, dtype="float32"), twin, max) == 0


def test_only_modules_of_one_order_share_a_matrix(mixed):
    ours, twin = map(load, mixed)
    instructions = model_of(ours).instructions
    products = [own for own in instructions if isinstance(own, Linear)][:6]
    fed = [(own.width, isinstance(instructions[own.x.place], Permute)) for own in products]
    assert fed == [(192, True), (64, True), (128, True), (256, False), (256, True), (128, True)]
    assert distance(ours, twin) < ROUNDING


def test_a_quant_type_needs_no_order(mixed):
    ours, twin = (load(folder, quant_type="weight_only_int8") for folder in mixed)
    assert not any(isinstance(own, Permute) for own in model_of(ours).instructions)
    assert distance(ours, twin, max) == 0


def test_an_adapter_and_trees_on_scattered_groups(mixed, tmp_path):
    random, factors = np.random.default_rng(0), {}
    for name, weight in load_file(mixed[1] / "model.safetensors").items():
        if name.endswith("proj.weight"):
            for half, shape in {"A": (4, weight.shape[1]), "B": (len(weight), 4)}.items():
                key = f"base_model.model.{name.replace('weight', f'lora_{half}.weight')}"
                factors[key] = random.standard_normal(shape, np.float32) / 8
    save_file(factors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 4}))
    ours, twin = (load(folder, lora_path=tmp_path) for folder in mixed)
    assert distance(ours, twin) < ROUNDING
    assert distance(ours, load(mixed[1])) > 1
    plain = ours.generate(PROMPTS, temperature=0)
    drafting = load(mixed[0], TreeOracle(PROMPTS, plain, 5, 4), "exact", lora_path=tmp_path)
    drafted = drafting.generate(PROMPTS, temperature=0)
    assert answers(drafted) == answers(plain)
    assert total(drafted, "accepted") > 20


def test_a_multimodal_model_s_text_loads(tmp_path):
    def wrapped(weights):
        return {f"language_model.{name}": own for name, own in weights.items()}

    folder, twin = write_pair(tmp_path, None, {"proj": SCATTERED}, wrapped)
    text = json.loads((twin / "config.json").read_text())
    change_config(folder, model_type="llava", text_config=text, quantization_config=GPTQ)
    ours = load(folder)
    assert model_of(ours).storage == "uint4_32 + float32"
    assert distance(ours, load(twin)) < ROUNDING


def test_a_bias_without_a_place_must_be_zero(tmp_path):
    folder, _ = write_pair(tmp_path, GPTQ, {"proj": {"layout": "gptq"}})
    change_tensors(folder, {"model.layers.1.mlp.up_proj.bias": np.eye(1, 256, 7, np.float16)[0]})
    with refused("'model.layers.1.mlp.up_proj.bias', which is not zero"):
        load(folder)
