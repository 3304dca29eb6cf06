"""Tiny random models that transformers itself saves, and how far we are from it."""

import numpy as np
import torch
import transformers

from tests.reference import reference_logits, reference_logprobs
from tests.scripted import PROMPTS
from tests.tiny_model import write_tiny_model

SIZES = {
    "vocab_size": 260,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 257,
    "eos_token_id": 258,
}
FEW_EXPERTS = {"num_experts": 5, "num_local_experts": 5, "num_experts_per_tok": 2}
FEW_EXPERTS |= {"moe_intermediate_size": 40, "shared_expert_intermediate_size": 72}
# Drawn widely, so that the log-probabilities reach beyond each row's top token.
SAMPLED = {"temperature": 2.0, "top_p": 1, "seed": 0, "min_length": 0, "ignore_eos": True}


def save_with_transformers(folder, model_type="llama", **settings):
    """Biases and norms are random too: initialisation leaves them at 0 and 1, which would hide mistakes."""
    torch.manual_seed(0)
    usual = transformers.AutoConfig.for_model(model_type)
    sizes = {
        usual.attribute_map.get(key, key): value
        for key, value in (SIZES | FEW_EXPERTS).items()
        if hasattr(usual, key)
    }
    config = transformers.AutoConfig.for_model(model_type, **sizes | {"pad_token_id": None} | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if "norm" in name or ".ln_" in name:
            weight.data.uniform_(0.6, 1.6)
        else:
            weight.data.normal_(std=1.3 / weight.shape[-1] ** 0.5 if weight.ndim > 1 else 0.5)
        if "correction" in name:
            weight.data /= 8
    model.save_pretrained(write_tiny_model(folder))
    return folder


def distance(predictor, reference, prompts=PROMPTS[1:3], reduce=np.max):
    """Between our log-probabilities of the answers that we draw, and the reference model's."""
    gaps = []
    for prompt, result in zip(prompts, predictor.generate(prompts, **SAMPLED), strict=True):
        assert result.error is None
        logits = reference_logits(reference, prompt.encode(), result.token_ids)
        gaps += list(np.subtract(result.logprobs, reference_logprobs(logits, result.token_ids)))
    return reduce(np.abs(gaps))
