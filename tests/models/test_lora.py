"""Adapters that `peft` saves."""

import itertools
import json
import shutil

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from predictor import PredictorError
from predictor.engine.identity import answer_identity
from predictor.model_loader.adapters import open_fitting_adapter
from predictor.model_loader.base import AdapterChoice
from predictor.model_loader.families import record
from predictor.model_loader.loading import open_checkpoint
from predictor.predictor import pipeline_of
from tests.checkpoints.faults import refused
from tests.checkpoints.test_hub import NAME, downloaded, hub  # noqa: F401
from tests.models.adapters import (
    BASES,
    CONFIG,
    PROJECTIONS,
    TABLES,
    WEIGHTS,
    change_settings,
    load_with_peft,
    run,
    save_adapter,
)
from tests.models.saved import distance, save_with_transformers
from tests.reference import load_reference, reference_logits, reference_logprobs
from tests.scripted import DRAFTERS, PROMPTS, TreeOracle, answers, load, load_drafting, total

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.mark.no_cover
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


@pytest.mark.no_cover
@pytest.mark.real_model
def test_a_real_model_agrees_with_peft(tmp_path):
    base = open_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct").folder
    adapter, prompt = save_adapter(tmp_path, base, spread=0.03, target_modules="all-linear"), "The Thames is"
    tokens = Tokenizer.from_file(str(base / "tokenizer.json")).encode(prompt).ids
    (result,) = load(base, lora_path=adapter, dtype="float32").generate([prompt], temperature=0)
    reference = load_with_peft(base, adapter)

    def logprobs():
        return reference_logprobs(reference_logits(reference, tokens, result.token_ids), result.token_ids)

    assert result.logprobs == pytest.approx(logprobs(), abs=1e-3)
    with reference.disable_adapter():
        assert result.logprobs != pytest.approx(logprobs(), abs=0.05)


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
        return answer_identity(pipeline_of(load(base, lora_path=path)))["lora_path"]

    assert identity(own_copy) == identity(adapter) is not None
    save_file({key: -value for key, value in load_file(adapter / WEIGHTS).items()}, own_copy / WEIGHTS)
    assert identity(own_copy) != identity(adapter)


def test_a_hub_name(base, adapter, hub):  # noqa: F811
    with refused(f"no {CONFIG}"):
        run(base, "someone/model")
    hub.folder = adapter
    assert run(base, NAME) == run(base, adapter)
    assert downloaded(hub) == {CONFIG, WEIGHTS}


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
        (edit(lambda t, m: t.update({"two\nlines.weight": np.ones(4)})), "two.+lines"),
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


def test_any_value_of_any_setting_loads_or_gets_one_line(base, own_copy):
    checkpoint, path = open_checkpoint(str(base)), own_copy / CONFIG
    recorded, settings, refusals = record(checkpoint.config), json.loads(path.read_text()), []
    values = [None, -1, 1e999, "a\nb", [[]], {"a\nb": {}}, {"q_proj": "x"}]
    for key, value in itertools.product(settings, values):
        path.write_text(json.dumps(settings | {key: value}))
        try:
            open_fitting_adapter(AdapterChoice(str(own_copy), 1.0), checkpoint, recorded)
        except PredictorError as error:
            refusals.append(str(error))
    assert len(refusals) > 50
    assert not any("\n" in refusal for refusal in refusals)
