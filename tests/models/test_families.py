import copy
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from predictor.evaluation.internals import engine_of
from predictor.model_loader.families import all_families, record
from predictor.model_loader.loading import open_checkpoint
from predictor.models import llama, qwen3
from predictor.state.batch import Feed
from predictor.text.loading import load_tokenizer
from tests.checkpoints.faults import refused
from tests.gguf_model import llama_cpp_logits, needs_llama_cpp, write_gguf
from tests.internals import poison_cache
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
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return {
        name: save_with_transformers(tmp_path_factory.mktemp("family"), kind, **copy.deepcopy(settings))
        for name, (kind, settings) in MODELS.items()
    }


def test_every_family_has_a_model_here():
    assert {family.model_type for family in all_families()} == {kind for kind, _ in MODELS.values()}


@pytest.mark.parametrize("kernels", ["", "plain"])
@pytest.mark.parametrize("name", MODELS)
def test_logits_equal_those_of_transformers(saved, monkeypatch, name, kernels):
    monkeypatch.setenv("PREDICTOR_KERNELS", kernels)
    predictor = load(saved[name], batch_size=2, prefill_chunk_size=50, max_length=12)
    assert distance(predictor, load_reference(saved[name])) < 1e-4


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
    assert distance(load(longer), load_reference(saved["Mistral"])) > 0.1


def test_qwen2_without_layer_types_slides_from_max_window_layers(tmp_path):
    path = save_with_transformers(tmp_path, "qwen2", **SLIDING, max_window_layers=2) / "config.json"
    config = json.loads(path.read_text())
    del config["layer_types"]  # as transformers 4 wrote it
    path.write_text(json.dumps(config))
    assert distance(load(tmp_path), load_reference(tmp_path)) < 1e-4


@pytest.mark.parametrize("storage", [{}, {"quant_type": "weight_only_int4"}], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_trees_stay_bit_equal_past_the_window(saved, name, storage):
    require_bit_equal_trees(saved[name], storage)


@needs_llama_cpp
@pytest.mark.parametrize(
    "family", [own for own in all_families() if own.gguf], ids=lambda family: family.name
)
def test_a_gguf_file_gives_the_logits_of_llama_cpp(tmp_path, family):
    require_logits_of_llama_cpp(save_with_transformers(tmp_path / "model", family.model_type, head_dim=16))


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
    path, prompt = write_gguf(folder / "model.gguf", folder), "the cat sat on the mat"
    feed = Feed(list(prompt.encode()), 0, [0, 1])
    ours = engine_of(load(path)).runner.logits([feed]).numpy()[0]
    np.testing.assert_allclose(ours, llama_cpp_logits(path, prompt), atol=1e-3)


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


def test_a_layer_without_rope_and_a_module_in_two_matrices_agree_with_transformers(tmp_path, add_family):
    source = (
        Path(llama.__file__).read_text(encoding="utf-8").replace("LlamaForCausalLM", "SmolLM3ForCausalLM")
    )
    source = source.replace('model_type="llama"', 'model_type="smollm3"').replace(
        "    return g.attention(project_qkv(g, config, layer, x), config.num_heads, config.rope)",
        '    g.linear(x, layer["self_attn.q_proj"].matrix(64))\n'
        '    rope = config.rope if config.get("no_rope_layers")[layer.layer] else config.no_rope\n'
        "    return g.attention(project_qkv(g, config, layer, x), config.num_heads, rope)",
    )
    add_family("with_nope", source)
    folder = save_with_transformers(
        tmp_path / "model", "smollm3", no_rope_layers=[1, 0, 1], pad_token_id=None
    )
    assert distance(load(folder), load_reference(folder)) < 1e-4
