"""Whole GGUF models, against their own safetensors and against llama.cpp."""

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from benchmarks.engines.gguf_files import gguf_file
from predictor.evaluation.internals import engine_of
from predictor.evaluation.passes import forced_logits
from predictor.model_loader.loading import open_checkpoint
from tests.gguf_model import llama_cpp_logits, needs_llama_cpp, run_llama_cpp, write_gguf
from tests.scripted import PROMPTS, answers, load, load_drafting, total
from tests.tiny_model import write_tiny_model

PROMPT = "the cat sat on the mat, and 12 dogs did not; why is that so?"
EPSILON = 2**-16  # a file holds float32
WIDE = {"hidden_size": 256, "intermediate_size": 512}  # rows of whole blocks, for every kind
DIVISORS = np.array([1, 1, 1.5, 3, 8, 8, 8, 8], np.float32)


def write_family(folder, family, **config):
    named = {"model_type": family, "architectures": [f"{family.title()}ForCausalLM"]}
    path = write_tiny_model(folder, rms_norm_eps=EPSILON, **named, **config) / "model.safetensors"
    extras = {
        "qwen2": {"q_proj.bias": 64, "k_proj.bias": 32, "v_proj.bias": 32},
        "qwen3": {"q_norm.weight": 32, "k_norm.weight": 32},
    }
    weights, rng = load_file(path), np.random.default_rng(0)
    for layer in range(2):
        for name, size in extras.get(family, {}).items():
            weights[f"model.layers.{layer}.self_attn.{name}"] = rng.uniform(0, 2, size).astype(np.float32)
    save_file(weights, path, metadata={"format": "pt"})
    return folder


def last_logits(path, **options):
    runner = engine_of(load(path, **options)).runner
    return list(forced_logits(runner, list(PROMPT.encode()), 1))[-1][1].numpy()[-1]


def distance(logits, expected):
    return np.linalg.norm(logits - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("family", "kind", "config", "metadata"),
    [
        ("llama", "F32", {}, {}),
        ("llama", "F16", {"dtype": "float16", "tie_word_embeddings": True}, {}),
        ("llama", "BF16", {"dtype": "bfloat16", "head_dim": 32}, {}),
        ("mistral", "F32", {"sliding_window": 8}, {"llama.attention.sliding_window": 8}),
        ("qwen2", "F32", {}, {}),
        ("qwen3", "F32", {"head_dim": 32}, {}),
    ],
)
def test_a_float_file_answers_as_its_safetensors_do(tmp_path, family, kind, config, metadata):
    folder = write_family(tmp_path / "model", family, **config)
    path = write_gguf(tmp_path / "a.gguf", folder, kind, metadata)
    ours, theirs = (load(model, chat_template=None, seed=0).generate(PROMPTS) for model in (path, folder))
    assert answers(ours) == answers(theirs)


@pytest.mark.real_model
def test_a_real_bf16_file_answers_as_its_safetensors_do(tmp_path):
    folder = open_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct").folder
    path = gguf_file(str(folder), str(tmp_path), "135M", "bf16")
    prompts = ["What is the capital of France?", "Translate 你好 😀:\n\n    x  =  1234"]
    options = {"chat_template": None, "temperature": 0, "max_length": 16}
    ours, theirs = (load(model, **options).generate(prompts) for model in (path, folder))
    assert answers(ours) == answers(theirs)
    assert "Paris" in ours[0].text


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("wide"), **WIDE)


@pytest.mark.parametrize(("kind", "format"), [("Q8_0", "int8"), ("Q4_0", "int4"), ("Q1_0", "int1")])
def test_blocks_keep_their_values_and_their_size_in_memory(wide, tmp_path, kind, format):
    path = write_gguf(tmp_path / "a.gguf", wide, kind)
    runner, stored = engine_of(load(path)).runner, open_checkpoint(str(path)).weights
    matrices, ops = [product.matrix for product in runner.model.products], runner.ops
    for matrix, names in [
        (matrices[-1], ["lm_head.weight"]),
        (matrices[4], [f"model.layers.1.self_attn.{part}_proj.weight" for part in "qkv"]),
        (matrices[3], ["model.layers.0.mlp.down_proj.weight"]),
    ]:
        held = ops.embed(range(matrix.outputs), matrix).numpy()
        np.testing.assert_array_equal(held, np.concatenate([stored.read(name) for name in names]))
        assert matrix.format == format
    assert ops.matrix_bytes(matrix.shape) == stored.read_blocks(names[0]).size


@pytest.mark.parametrize(("target", "draft"), [(None, "Q8_0"), ("Q4_0", "Q8_0"), ("Q1_0", "Q1_0")])
def test_a_file_serves_as_target_and_as_draft_model(wide, tmp_path, target, draft):
    model = write_gguf(tmp_path / "target.gguf", wide, target) if target else wide
    draft_model = write_gguf(tmp_path / "draft.gguf", wide, draft)
    options = {"speculate_draft_policy": "fixed", "speculate_max_draft_token_num": 3, "temperature": 0}
    results = load_drafting(model, "draft_model", draft_model, "exact", **options).generate(PROMPTS)
    assert answers(results) == answers(load(model, temperature=0).generate(PROMPTS))
    assert total(results, "accepted") > 0


@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "config", "settings", "tensors"),
    [
        ("llama", {}, {}, {}),
        ("llama", {}, {}, {"rope_freqs.weight": DIVISORS}),
        ("llama", {}, {"type": "linear", "factor": 4.0}, {}),
        ("qwen2", {"tie_word_embeddings": True}, {}, {}),
        ("qwen3", {"head_dim": 32}, {}, {}),
        ("qwen3", {"head_dim": 32}, {"type": "yarn", "factor": 4.0, "original_context_length": 128}, {}),
    ],
)
def test_float_logits_equal_llama_cpps(tmp_path, family, config, settings, tensors):
    metadata = {f"{family}.rope.scaling.{key}": value for key, value in settings.items()}
    folder = write_family(tmp_path / "model", family, **config)
    path = write_gguf(tmp_path / "a.gguf", folder, "F32", metadata, tensors)
    assert distance(last_logits(path), llama_cpp_logits(path, PROMPT)) < 1e-4


@needs_llama_cpp
@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q1_0", "Q4_K_M", "Q5_K_M", "Q2_K", "IQ4_XS"])
def test_a_file_from_llama_cpps_quantizer_gives_its_logits(wide, tmp_path, caplog, monkeypatch, kind):
    path = tmp_path / "a.gguf"
    run_llama_cpp("quantize", write_gguf(tmp_path / "float.gguf", wide), path, kind, 1)
    assert kind.removesuffix("_M") in {tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    # These kernels round activations in groups of 32, as llama.cpp does but for kinds with blocks of 256.
    # Quantizing itself moves the logits by 0.05 for Q8_0, and by over 0.4 for the others.
    monkeypatch.setenv("PREDICTOR_KERNELS", "portable")
    assert distance(last_logits(path), llama_cpp_logits(path, PROMPT)) < (
        0.045 if kind.endswith("_0") else 0.08
    )
    assert "converting" not in caplog.text
