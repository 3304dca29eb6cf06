"""Our decoder on checkpoints that PaddleNLP saved."""

import numpy as np
import pytest

from predictor.evaluation.internals import engine_of, tokenizer_of
from tests.checkpoints.faults import refused
from tests.paddlenlp.real import (
    PROMPT,
    build,
    our_logits,
    ours,
    random_tokens,
    save,
    their_greedy,
    their_logits,
)

FUSED = {"fuse_attention_qkv": True, "fuse_attention_ffn": True}
TIED = {"tie_word_embeddings": True}
SAFE, SHARDED, BF16 = {"safe_serialization": True}, {"max_shard_size": "60KB"}, {"dtype": "bfloat16"}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CASES = [
    ("Llama", {}, {}),
    ("Llama", FUSED, SHARDED | BF16),
    ("Llama", TIED | {"num_key_value_heads": 4, "fuse_attention_qkv": True}, SAFE | BF16),
    ("Llama", {"rope_scaling_type": "linear", "rope_scaling_factor": 4.0}, SAFE | SHARDED),
    ("Llama", {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 32}}, {"dtype": "float16"}),
    ("Llama", {"rope_scaling_type": "ntk", "rope_scaling_factor": 4.0}, {}),
    ("Mistral", {"rope_theta": 500.0}, SAFE),
    ("Mistral", TIED, BF16),
    ("Qwen2", {}, SHARDED),
    ("Qwen2", FUSED | TIED, SAFE | SHARDED | BF16),
]


@pytest.mark.parametrize(("family", "settings", "layout"), CASES)
def test_logits_and_greedy_tokens_equal_paddlenlp_s(tmp_path, family, settings, layout):
    model = build(family, **settings)
    folder = save(model, tmp_path, **layout)
    assert any(folder.glob("*.index.json")) == ("max_shard_size" in layout)
    assert engine_of(ours(folder)).runner.model.dtype == layout.get("dtype", "float32")
    predictor, tokens = ours(folder, dtype="float32"), random_tokens(40)
    assert "PaddleNLP" not in predictor.describe()
    np.testing.assert_allclose(our_logits(predictor, tokens), their_logits(model, tokens), atol=3e-4)
    expected = their_greedy(model, tokenizer_of(predictor).encode_prompt(PROMPT).token_ids, 12)
    assert len(set(expected)) > 3
    assert predictor.predict([PROMPT], return_tokens=True)[1] == [expected]


@pytest.mark.parametrize(
    ("settings", "name"),
    [({"alibi": True}, "alibi"), ({"rope_scaling_type": "dynamic_ntk", "rope_scaling_factor": 2.0}, "ntk")],
)
def test_other_maths_is_refused(tmp_path, settings, name):
    with refused(name):
        ours(save(build("Llama", **settings), tmp_path))
