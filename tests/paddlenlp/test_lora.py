"""Adapters that PaddleNLP saved, against its own forward pass."""

import numpy as np
import pytest

from predictor.checkpoints.paddlenlp_package import import_paddlenlp
from predictor.evaluation.internals import tokenizer_of
from tests.checkpoints.faults import refused
from tests.paddlenlp import real

FUSED = {"fuse_attention_qkv": True, "fuse_attention_ffn": True}
EVERY_PROJECTION = [".*_proj"]


def adapt(model, folder, unified=False, target_modules=EVERY_PROJECTION, **options):
    """Changes `model`. The trainer's unified checkpoint is the one in safetensors."""
    peft = import_paddlenlp("peft")
    config = peft.LoRAConfig(r=4, lora_alpha=6, target_modules=target_modules, dtype="float32", **options)
    adapted = peft.LoRAModel(model, config)
    adapted.mark_only_lora_as_trainable()
    real.randomize([(name, value) for name, value in model.named_parameters() if "lora_" in name], seed=1)
    adapted.eval()
    if unified:
        saving = import_paddlenlp("trainer.unified_checkpoint.load_save_single_card")
        saving.save_single_card_checkpoint(adapted, str(folder))
    else:
        adapted.save_pretrained(str(folder))
    assert any(folder.glob("peft_model*.safetensors")) == unified
    return str(folder)


@pytest.mark.parametrize(
    ("family", "settings", "options"),
    [
        ("Llama", {}, {}),
        ("Llama", FUSED, {"unified": True, "rslora": True}),
        ("Qwen2", FUSED | {"tie_word_embeddings": True}, {}),
        ("Mistral", {}, {"unified": True, "target_modules": [".*q_proj", ".*layers.1.*v_proj"]}),
        ("GPT", FUSED, {"target_modules": [".*_proj", ".*linear[12]"]}),
        # With all its experts chosen, so that rounding can't change the choice.
        ("Mixtral", {"num_experts_per_tok": 4}, {"target_modules": [".*o_proj", ".*w[123]"]}),
    ],
)
def test_an_adapter_gives_paddlenlp_s_logits(tmp_path, family, settings, options):
    model, tokens = real.build(family, **settings), real.random_tokens(24)
    base, without = real.save(model, tmp_path / "base"), real.their_logits(model, tokens)
    adapter = adapt(model, tmp_path / "adapter", **options)
    expected = real.their_logits(model, tokens)
    predictor = real.ours(base, lora_path=adapter)
    np.testing.assert_allclose(real.our_logits(predictor, tokens), expected, atol=5e-4)
    prompt = tokenizer_of(predictor).encode_prompt(real.PROMPT).token_ids
    assert predictor.predict([real.PROMPT], return_tokens=True)[1] == [real.their_greedy(model, prompt, 12)]

    # Quantizing moves the logits too, but by much less than the adapter does.
    effect = np.linalg.norm(expected - without)
    for quant_type, share in [("weight_only_int8", 0.1), ("weight_only_int4", 0.6)]:
        logits = real.our_logits(real.ours(base, lora_path=adapter, quant_type=quant_type), tokens)
        assert np.linalg.norm(logits - expected) < share * effect


@pytest.mark.parametrize("kind", ["pissa", "use_mora", "lora_use_mixer"])
def test_adapters_with_other_maths_are_refused(tmp_path, kind):
    model = real.build("Llama")
    base = real.save(model, tmp_path / "base")
    adapter = adapt(model, tmp_path / "adapter", **{kind: True})
    with refused(kind):
        real.ours(base, lora_path=adapter)


def test_an_adapter_for_another_base_is_refused(tmp_path):
    adapter = adapt(real.build("Qwen2"), tmp_path / "adapter")
    with refused("trained on qwen2"):
        real.ours(real.save(real.build("Llama"), tmp_path / "base"), lora_path=adapter)
