import copy
import functools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file, save_file

from predictor.model_loader.families import all_families, record
from predictor.model_loader.loading import open_checkpoint
from predictor.models import llama, qwen3
from predictor.text.loading import load_tokenizer
from tests.checkpoints.faults import refused
from tests.gguf_model import llama_cpp_logits, needs_llama_cpp, write_gguf
from tests.internals import poison_cache
from tests.models import logits
from tests.models.adapters import change_settings, load_with_peft, save_adapter
from tests.models.saved import SAMPLED, SIZES, distance, save_with_transformers
from tests.reference import load_reference
from tests.scripted import PROMPTS, TreeOracle, answers, load, total
from tests.text.older_tokenizers import write_merges

EXAMPLE = Path(__file__).parents[2] / "docs/examples/olmo2.py"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = {"original_max_position_embeddings": 32}
SLIDING = {"use_sliding_window": True, "sliding_window": 9}
ALTERNATING = ["sliding_attention", "full_attention", "sliding_attention"]
YARN = {"rope_type": "yarn", "factor": 16.0, **ORIGINAL}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.2, 1.5, 1.7, 2.0],
    "long_factor": [1.0, 2.0, 4.0, 8.0, 16.0, 32.0],
    "attention_factor": 1.2,
}
UNTIED = {"tie_word_embeddings": False}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.15}
GRANITE |= {"logits_scaling": 1.5, "rms_norm_eps": 0.01}
GEMMA = {"head_dim": 24, "query_pre_attn_scalar": 24, "sliding_window": 9}
GEMMA_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 2e4},
}
LFM2_BIASES = {"full_attn_idxs": [2], "conv_bias": True, "conv_L_cache": 5}
MROPE = {"rope_type": "default", "rope_theta": 1e3, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
DELTA_NET = {"head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 6}
DELTA_NET |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
ODD_DELTA_NET = {"linear_key_head_dim": 24, "linear_value_head_dim": 40, "linear_conv_kernel_dim": 3}
ODD_DELTA_NET |= {"layer_types": ["full_attention", *["linear_attention"] * 2], "rope_scaling": YARN}
MODELS = {
    "Llama 2, linear": (
        "llama",
        {"num_key_value_heads": 4, "rope_scaling": {"type": "linear", "factor": 4.0}},
    ),
    "Llama 3": ("llama", {"rope_scaling": LLAMA3 | ORIGINAL, "rope_theta": 5e5, "tie_word_embeddings": True}),
    "Mistral": ("mistral", {"sliding_window": 7, "head_dim": 24}),
    "Mistral, no window": ("mistral", {"sliding_window": None}),
    "Mistral, layer_types": ("mistral", {"sliding_window": 70, "layer_types": ALTERNATING}),
    "Qwen2": ("qwen2", {"tie_word_embeddings": True, "rope_theta": 1e6, "sliding_window": 9}),
    "Qwen2, upper layers slide": ("qwen2", SLIDING | {"max_window_layers": 1}),
    "Qwen3, layer_types": ("qwen3", SLIDING | {"layer_types": ALTERNATING, "head_dim": 32}),
    "Qwen3, YaRN": ("qwen3", {"rope_scaling": {"rope_type": "yarn", "factor": 16.0, **ORIGINAL}}),
    "Qwen3, biases": ("qwen3", {"attention_bias": True, "head_dim": 16}),
    "Llama, biases and YaRN": ("llama", {"attention_bias": True, "mlp_bias": True, "rope_scaling": YARN}),
    "GPT-2": ("gpt2", {}),
    "GPT-2, scaled by layer": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 72, **UNTIED}),
    "Granite": ("granite", GRANITE),
    "Granite, biases": ("granite", GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "Granite MoE": ("granitemoe", GRANITE | {"intermediate_size": 40, "tie_word_embeddings": True}),
    "Gemma 2": ("gemma2", GEMMA | {"attn_logit_softcapping": 4.0, "final_logit_softcapping": 3.0}),
    "Gemma 3": ("gemma3_text", GEMMA | {"num_hidden_layers": 7, "rope_parameters": GEMMA_ROPES}),
    "Gemma 3, layer_types": (
        "gemma3_text",
        GEMMA | {"layer_types": ALTERNATING, "query_pre_attn_scalar": 50},
    ),
    "Phi-4-mini": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 256}),
    "Phi-3": ("phi3", {"sliding_window": 9, "intermediate_size": 88}),
    "SmolLM3": ("smollm3", {"num_hidden_layers": 5}),
    "SmolLM3, a window": ("smollm3", SLIDING | {"no_rope_layers": [1, 0, 1], "rope_scaling": YARN}),
    "ERNIE 4.5": ("ernie4_5", {"head_dim": 24}),
    "ERNIE 4.5, biases": ("ernie4_5", {"head_dim": 16, "use_bias": True, **UNTIED}),
    "ERNIE 4.5 MoE": ("ernie4_5_moe", {}),
    "Mixtral": ("mixtral", {}),
    "Mixtral, a window": ("mixtral", {"sliding_window": 9, "num_experts_per_tok": 3}),
    "Qwen2-MoE": ("qwen2_moe", {}),
    "Qwen2-MoE, some dense": ("qwen2_moe", SLIDING | {"mlp_only_layers": [1], "norm_topk_prob": True}),
    "Qwen3-MoE": ("qwen3_moe", {"norm_topk_prob": True}),
    "Qwen3-MoE, some dense": ("qwen3_moe", SLIDING | {"decoder_sparse_step": 2}),
    "LFM2": ("lfm2", {"layer_types": ["conv", "full_attention", "conv"], "block_multiple_of": 48}),
    "LFM2, biases": ("lfm2", LFM2_BIASES | {"block_auto_adjust_ff_dim": False, **UNTIED}),
    "Qwen3.5": ("qwen3_5_text", DELTA_NET | {"num_hidden_layers": 4, "rope_parameters": MROPE}),
    "Qwen3.5, odd sizes": ("qwen3_5_text", DELTA_NET | ODD_DELTA_NET | {"attention_bias": True}),
    "Qwen3.5-MoE": ("qwen3_5_moe_text", DELTA_NET | {"full_attention_interval": 2}),
}
# One of each family, which a GGUF file can describe whole.
FIRSTS = [*{kind: name for name, (kind, _) in reversed(MODELS.items())}.values()]
IN_GGUF = sorted({*FIRSTS, "Mistral, no window", "Qwen3, YaRN"} - {"Mistral", "Qwen3, layer_types"})


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(name):
        kind, settings = MODELS[name]
        return save_with_transformers(tmp_path_factory.mktemp("family"), kind, **copy.deepcopy(settings))

    return save


def test_every_family_has_a_model_here():
    assert {family.model_type for family in all_families()} == {kind for kind, _ in MODELS.values()}


@pytest.mark.parametrize("kernels", ["", "plain"])
@pytest.mark.parametrize("name", MODELS)
def test_logits_equal_those_of_transformers(saved, monkeypatch, name, kernels):
    monkeypatch.setenv("PREDICTOR_KERNELS", kernels)
    predictor = load(saved(name), batch_size=2, prefill_chunk_size=50, max_length=12)
    assert distance(predictor, load_reference(saved(name))) < 1e-4


def test_a_new_file_is_all_that_a_family_needs_in_any_format(tmp_path, add_family):
    folder = save_with_transformers(tmp_path / "safetensors", "qwen3", head_dim=16, rms_norm_eps=2**-16)
    expected = answers(load(folder).generate(PROMPTS[:1], **SAMPLED))
    change_settings(folder / "config.json", model_type="novel", architectures=["Novel"], rope_theta=1e4)
    paddlenlp = shutil.copytree(folder, tmp_path / "paddlenlp")
    tensors = {
        name.replace("model.", "novel."): array if "embed" in name else array.T.copy()
        for name, array in load_file(folder / "model.safetensors").items()
    }
    save_file(tensors, paddlenlp / "model.safetensors")
    models = [folder, paddlenlp, write_gguf(tmp_path / "novel.gguf", folder)]
    for model in models:
        with refused("novel.* not supported"):
            load(model)
    source = (
        Path(qwen3.__file__).read_text().replace("Qwen3ForCausalLM", "Novel").replace('"qwen3"', '"novel"')
    )
    add_family("novel", source)
    for model in models:
        assert answers(load(model).generate(PROMPTS[:1], **SAMPLED)) == expected
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    write_merges(folder)
    assert (
        len(load_tokenizer(open_checkpoint(str(folder))).encode("1234")) == 4
    )  # Qwen2's rule, and not GPT-2's


def test_the_comparison_sees_a_window_that_is_one_too_long(saved, tmp_path):
    longer = save_with_transformers(tmp_path, "mistral", **MODELS["Mistral"][1] | {"sliding_window": 8})
    assert distance(load(longer), load_reference(saved("Mistral"))) > 0.1


def test_qwen2_without_layer_types_slides_from_max_window_layers(tmp_path):
    path = save_with_transformers(tmp_path, "qwen2", **SLIDING, max_window_layers=2) / "config.json"
    config = json.loads(path.read_text())
    del config["layer_types"]  # as transformers 4 wrote it
    path.write_text(json.dumps(config))
    assert distance(load(tmp_path), load_reference(tmp_path)) < 1e-4


@pytest.mark.no_cover
@pytest.mark.parametrize("storage", [{}, {"quant_type": "weight_only_int4"}], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_trees_stay_bit_equal_past_the_window(saved, name, storage):
    require_bit_equal_trees(saved(name), storage)


@needs_llama_cpp
@pytest.mark.parametrize("name", IN_GGUF)
def test_a_gguf_file_gives_the_logits_of_llama_cpp(saved, tmp_path, name):
    require_logits_of_llama_cpp(shutil.copytree(saved(name), tmp_path / "model"))


@pytest.mark.parametrize("name", IN_GGUF)
def test_a_gguf_file_gives_the_answers_of_its_folder(saved, tmp_path, name):
    assert (
        distance(
            load(write_gguf(tmp_path / "model.gguf", saved(name)), max_length=4), load_reference(saved(name))
        )
        < 1e-4
    )


def test_the_example_in_the_manual_is_a_whole_family_for_transformers(olmo2, tmp_path, monkeypatch):
    require_bit_equal_trees(olmo2, {"quant_type": "weight_only_int4"})
    adapter = save_adapter(tmp_path / "adapter", olmo2)
    assert distance(load(olmo2, lora_path=str(adapter)), load_with_peft(olmo2, adapter)) < 1e-4
    for kernels in ("", "plain"):
        monkeypatch.setenv("PREDICTOR_KERNELS", kernels)
        assert distance(load(olmo2, prefill_chunk_size=50), load_reference(olmo2)) < 1e-4


@needs_llama_cpp
def test_the_example_in_the_manual_reads_gguf_files(olmo2):
    require_logits_of_llama_cpp(olmo2)


@pytest.fixture
def olmo2(tmp_path, add_family):
    add_family("olmo2", EXAMPLE.read_text(encoding="utf-8"))
    return save_with_transformers(tmp_path / "olmo2", "olmo2")


def require_logits_of_llama_cpp(folder):
    path, prompt = write_gguf(folder / "model.gguf", folder), logits.PROMPT.decode()
    ours = logits.ours(path)[-1]
    has_gelu = "gelu" in (folder / "config.json").read_text()  # which llama.cpp looks up in float16
    np.testing.assert_allclose(ours, llama_cpp_logits(path, prompt), atol=1e-2 if has_gelu else 1e-3)


def require_bit_equal_trees(folder, storage):
    shared = SAMPLED | storage | {"max_length": 40}
    plain = load(folder, **shared).generate(PROMPTS)
    drafter = TreeOracle(PROMPTS, plain, length=12, right=10)  # deeper than the shorter windows
    options = {"batch_size": 3, "prefill_chunk_size": 13, "num_threads": 2}
    predictor = load(folder, drafter, "exact", **shared, **options)
    poison_cache(predictor)
    results = predictor.generate(PROMPTS)
    assert answers(results) == answers(plain)
    assert total(results, "accepted") > 100


def test_a_stored_output_layer_is_tied_only_if_it_equals_the_embedding(tmp_path):
    path = save_with_transformers(tmp_path, vocab_size=1100) / "model.safetensors"
    change_settings(tmp_path / "config.json", tie_word_embeddings=True)
    assert distance(load(tmp_path, max_length=4), load_reference(tmp_path)) < 1e-4
    tensors = load_file(path)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
    save_file(tensors, path)
    assert open_checkpoint(str(tmp_path)).config["tie_word_embeddings"]
    tensors["lm_head.weight"][-1, -1] += 1
    save_file(tensors, path)
    assert not open_checkpoint(str(tmp_path)).config["tie_word_embeddings"]


@pytest.mark.parametrize(
    ("kind", "changes", "added", "name"),
    [
        ("llama", {"num_hidden_layers": 2}, {}, r"model.layers.2.\w+"),
        ("qwen2", {"model_type": "llama", "architectures": None}, {}, r"._proj.bias"),
        ("qwen3", {"model_type": "llama", "architectures": None}, {}, r"._norm"),
        ("llama", {}, {"lm_head.bias": (260,)}, "lm_head.bias"),
        ("llama", {}, {"model.layers.1.mlp.up_proj.weight_scale": ()}, "up_proj.weight_scale"),
    ],
)
def test_a_tensor_that_no_instruction_reads_is_refused_by_name(tmp_path, kind, changes, added, name):
    load(save_with_transformers(tmp_path, kind))
    change_settings(tmp_path / "config.json", **changes)
    add_tensors(tmp_path, added)
    with refused(f"has the tensor .*{name}.* no place for in a Llama model"):
        load(tmp_path)


def test_buffers_and_weights_for_mtp_or_vision_pass(tmp_path):
    expected = answers(load(save_with_transformers(tmp_path)).generate(PROMPTS[:1], **SAMPLED))
    names = ["model.layers.0.self_attn.rotary_emb.inv_freq", "mtp.fc.weight", "model.layers.3.eh_proj.weight"]
    add_tensors(
        tmp_path, dict.fromkeys([*names, "visual.blocks.0.norm1.weight", "v_head.summary.bias"], (8,))
    )
    change_settings(tmp_path / "config.json", num_nextn_predict_layers=1)
    assert answers(load(tmp_path).generate(PROMPTS[:1], **SAMPLED)) == expected


def add_tensors(folder, shapes):
    tensors = load_file(folder / "model.safetensors")
    tensors |= {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        ("        g.tap(x)\n", "", "call `tap` once after each layer"),
        ("g.logits(", "g.linear(", "end with `logits`"),
        ("config.rope)", "config.rope, window=None)", "`window` must be a whole number"),
        ('["v_proj"].matrix(keys)', '["v_proj"]', "a matrix is made by `matrix`"),
        ("g.tap(x)", 'g.tap(g.add(x, w["b"].vector(3)))', "a vector of 3 values"),
        ("g.join(q, k, v)", "g.join(q)", "`qkv` is not 4 queries"),
    ],
)
def test_a_mistake_in_a_familys_file_shows_as_it_is_recorded(add_family, good, bad, message):
    add_family("olmo2", EXAMPLE.read_text(encoding="utf-8").replace(good, bad))
    with pytest.raises(ValueError, match=message):
        record(SIZES | {"model_type": "olmo2"})


def test_a_module_may_be_in_two_matrices(saved, tmp_path, add_family):
    source = Path(llama.__file__).read_text(encoding="utf-8").replace('"llama"', '"twice"')
    extra = '    g.linear(x, layer["self_attn.q_proj"].matrix(64))\n'
    add_family("twice", source.replace("    qkv = project_qkv", f"{extra}    qkv = project_qkv"))
    folder = shutil.copytree(saved("Llama 3"), tmp_path / "model")
    change_settings(folder / "config.json", model_type="twice")
    assert distance(load(folder), load_reference(saved("Llama 3"))) < 1e-4


@pytest.mark.parametrize("name", ["Granite MoE", "Qwen2-MoE", "ERNIE 4.5 MoE"])
def test_experts_load_as_transformers_holds_them_too(saved, tmp_path, name):
    reference = load_reference(saved(name))
    reference.save_pretrained(shutil.copytree(saved(name), tmp_path / "fused"), save_original_format=False)
    assert any(
        key.endswith("experts.gate_up_proj") for key in load_file(tmp_path / "fused/model.safetensors")
    )
    assert distance(load(tmp_path / "fused", max_length=4), reference) < 1e-4


@pytest.mark.parametrize("is_original", [True, False])
@pytest.mark.parametrize("wrapper", ["gemma3", "llava"])
def test_a_multimodal_checkpoint_loads_as_its_text_model(saved, tmp_path, wrapper, is_original):
    text = saved({"gemma3": "Gemma 3", "llava": "Llama 3"}[wrapper])
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        wrapper, text_config=json.loads((text / "config.json").read_text()), vision_config=vision
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(load_reference(text).model.state_dict())
    model.save_pretrained(shutil.copytree(text, tmp_path / "whole"), save_original_format=is_original)
    assert distance(load(tmp_path / "whole", max_length=4), load_reference(text)) < 1e-4


def test_gpt2_drafts_up_to_its_last_position(tmp_path):
    folder = save_with_transformers(tmp_path, "gpt2", n_positions=len(PROMPTS[0]) + 21)
    plain = load(folder, **SAMPLED, max_length=30, src_length=len(PROMPTS[0])).generate(PROMPTS[:1])
    drafter = TreeOracle(PROMPTS[:1], plain, length=12, right=10)
    drafted = load(folder, drafter, "exact", **SAMPLED, max_length=30, src_length=len(PROMPTS[0]))
    assert answers(drafted.generate(PROMPTS[:1])) == answers(plain)
    assert len(plain[0].token_ids) == 21
