import numpy as np
import pytest
from huggingface_hub import constants

from predictor.model_loader.families import record
from predictor.model_loader.loading import open_checkpoint
from predictor.model_loader.tensors import find_tensors
from predictor.text.loading import load_tokenizer
from tests.checkpoints.faults import refused
from tests.checkpoints.test_hub import NAME, downloaded, hub  # noqa: F401
from tests.gguf_model import stored_as, write_gguf
from tests.models.recorded import summary_of
from tests.tiny_model import END_TOKEN_IDS

QUERY, KEY = (f"model.layers.1.self_attn.{part}_proj.weight" for part in "qk")
ONES = np.ones(64, np.float32)


@pytest.fixture
def opened(tiny_model, tmp_path):
    def write_and_open(metadata=(), tensors=(), kind="F32"):
        path = write_gguf(tmp_path / "a.gguf", tiny_model, kind, metadata, tensors)
        checkpoint = open_checkpoint(str(path), record)
        find_tensors(checkpoint, record(checkpoint.config))
        return checkpoint

    return write_and_open


def test_config_and_tokenizer_equal_the_folders(opened, tiny_model):
    checkpoint, folder = opened(), open_checkpoint(str(tiny_model))
    assert summary_of(checkpoint.config) == summary_of(
        folder.config | {"rms_norm_eps": float(np.float32(1e-5))}
    )
    assert checkpoint.end_token_ids == set(END_TOKEN_IDS)
    ours, theirs = load_tokenizer(checkpoint), load_tokenizer(folder)
    assert ours.encode_prompt("héllo") == theirs.encode_prompt("héllo")
    assert ours.fingerprint() == theirs.fingerprint()
    assert ours.template_fingerprint() == theirs.template_fingerprint()


@pytest.mark.parametrize(
    ("kind", "dtype"), [("F32", "float32"), ("F16", "float16"), ("BF16", "bfloat16"), ("Q4_0", "Q4_0")]
)
def test_any_rows_come_in_transformers_order(opened, tiny_model, kind, dtype):
    weights, original = opened(kind=kind).weights, open_checkpoint(str(tiny_model)).weights
    for name in (QUERY, KEY, "lm_head.weight"):
        assert (weights.dtype(name), weights.shape(name)) == (dtype, original.shape(name))
        blocks = stored_as(original.read(name), kind)[0].view(np.uint8)
        for start, stop in [(0, None), (3, 5), (7, 30), (16, 32), (20, 999), (9, 9), (999, 1000)]:
            np.testing.assert_array_equal(weights.read_blocks(name, start, stop), blocks[start:stop])
            rows = weights.read(name, start, stop)
            assert rows.flags.c_contiguous
            tolerance = 0.1 if kind == "Q4_0" else 0.004
            np.testing.assert_allclose(rows.astype(float), original.read(name, start, stop), atol=tolerance)


def test_without_an_output_tensor_the_embedding_is_tied(opened):
    checkpoint = opened(tensors={"output.weight": None})
    assert checkpoint.config["tie_word_embeddings"]
    assert "lm_head.weight" not in checkpoint.weights


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"scaling.type": "linear", "scaling.factor": 4.0}, {"rope_type": "linear", "factor": 4.0}),
        ({"scale_linear": 2.0}, {"rope_type": "linear", "factor": 2.0}),
        ({"scaling.type": "none", "scaling.factor": 4.0}, {"rope_type": "default"}),
        (
            {"scaling.type": "yarn", "scaling.factor": 4.0, "scaling.original_context_length": 128},
            {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
        ),
    ],
)
def test_rotary_scaling_is_carried_over(tiny_model, tmp_path, settings, expected):
    metadata = {f"llama.rope.{key}": value for key, value in settings.items()}
    checkpoint = open_checkpoint(str(write_gguf(tmp_path / "a.gguf", tiny_model, metadata=metadata)))
    original = {"original_max_position_embeddings": 512} if "factor" in expected else {}
    assert checkpoint.config["rope_parameters"] == {"rope_theta": 10000, **original, **expected}


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "qwen3next"}, {}, "architecture 'qwen3next'.*llama, phi3, qwen2"),
        ({"general.type": "adapter"}, {}, "is an adapter.*lora_path"),
        ({"general.architecture": "clip"}, {}, "mmproj"),
        ({"llama.expert_count": 8}, {}, "no tensor blk.0.ffn_down_exps"),
        ({"llama.rope.dimension_count": 8}, {}, "'llama.rope.dimension_count' to 8"),
        ({"llama.attention.causal": False}, {}, "llama.attention.causal"),
        ({"llama.attention.head_count": [4, 2]}, {}, r"head_count' to \[4, 2\]"),
        ({"llama.logit_scale": 0.5}, {}, "llama.logit_scale"),
        ({"prism.hadamard.version": 1}, {}, "prism.hadamard.version"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "longrope"),
        ({"llama.block_count": None}, {}, "lacks llama.block_count"),
        ({"llama.rope.freq_base": -1.0}, {}, r"rope_theta in \S+a.gguf"),
        ({"llama.block_count": 3}, {}, "no tensor blk.2.attn_norm.weight"),
        ({"llama.block_count": 1}, {}, "has the tensor 'blk.1"),
        ({"llama.feed_forward_length": 96}, {}, r"blk.0.ffn_gate.weight .* \[160, 64\].*\[96, 64\]"),
        ({}, {"blk.1.attn_output.bias": ONES}, "'blk.1.attn_output.bias'"),
        ({}, {"rope_freqs.weight": ONES}, "does not have 8 values"),
        ({}, {"output.weight": np.ones((260, 64), np.int8)}, "output.weight .* I8"),
        ({"tokenizer.ggml.tokens": None}, {}, "holds no tokenizer"),
        ({"tokenizer.ggml.token_type": [1]}, {}, "token_type .* malformed"),
        ({"tokenizer.ggml.eos_token_id": "x"}, {}, "eos_token_id .* malformed"),
        ({"tokenizer.ggml.tokens": ["a"] * 261, "tokenizer.ggml.token_type": None}, {}, "embeds only 260"),
    ],
)
def test_what_we_would_run_wrongly_is_refused_by_name(opened, metadata, tensors, message):
    with refused(message):
        opened(metadata, tensors)


def test_the_fingerprint_covers_the_file_alone(opened, tmp_path):
    first = opened().fingerprint()
    (tmp_path / "config.json").write_text("{}")
    assert opened().fingerprint() == first
    assert opened(tensors={"output_norm.weight": ONES}).fingerprint() != first


@pytest.mark.parametrize("name", ["a.gguf", "remote/a.gguf", "./a/b/c.gguf", "a/b/../c.gguf", "x/y/a.gguf"])
def test_a_wrong_path_does_not_go_to_the_hub(hub, tmp_path, monkeypatch, name):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    (tmp_path / "x" / "y").mkdir(parents=True)
    with refused("does not exist; check the path"):
        open_checkpoint(name)
    assert not hub.requests


def test_a_hub_file_is_fetched_with_its_parts_and_then_works_offline(hub, tiny_model, monkeypatch):  # noqa: F811
    write_gguf(hub.folder / "other.gguf", tiny_model)
    write_gguf(hub.folder / "m.gguf", tiny_model, split_max_tensors=12)
    parts = [f"m-0000{index}-of-00002.gguf" for index in (1, 2)]
    fingerprint = open_checkpoint(f"{NAME}/{parts[0]}").fingerprint()
    assert downloaded(hub) == set(parts)
    assert fingerprint == open_checkpoint(str(hub.folder / parts[0])).fingerprint()
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_checkpoint(f"{NAME}/{parts[0]}").fingerprint() == fingerprint
    with refused("other.gguf is not cached, and HF_HUB_OFFLINE"):
        open_checkpoint(f"{NAME}/other.gguf")
    assert not hub.requests


def test_a_hub_file_may_lie_in_a_subfolder(hub, tiny_model):  # noqa: F811
    (hub.folder / "Q4").mkdir()
    write_gguf(hub.folder / "Q4" / "m.gguf", tiny_model, split_max_tensors=12)
    checkpoint = open_checkpoint(f"{NAME}/Q4/m-00001-of-00002.gguf")
    assert checkpoint.folder.name == "Q4"
    assert QUERY in checkpoint.weights


@pytest.mark.parametrize(
    ("refusal", "message"),
    [("GatedRepo", "is gated"), ("RepoNotFound", "check the spelling"), (None, "has no file 'm.gguf'")],
)
def test_a_gated_or_misspelt_hub_name_is_explained(hub, refusal, message):  # noqa: F811
    hub.refusal = refusal
    with refused(message):
        open_checkpoint(f"{NAME}/m.gguf")


def test_the_norms_epsilon_is_not_guessed(opened):
    with refused("lacks llama.attention.layer_norm_rms_epsilon"):
        opened({"llama.attention.layer_norm_rms_epsilon": None})
