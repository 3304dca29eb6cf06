"""Random adapters that `peft` itself saves."""

import copy
import json

import peft
import torch

from tests.models.saved import SAMPLED
from tests.reference import load_reference
from tests.scripted import PROMPTS, answers, load

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
TABLES = ["embed_tokens", "lm_head"]
BASES = {
    "llama": {"intermediate_size": 88},  # not a whole number of gate runs
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 32},
}


def train(model, spread=0.08, **settings):
    """A stand-in for training: whatever peft would train is moved at random."""
    torch.manual_seed(1)
    settings = {"r": 4, "lora_alpha": 6, "target_modules": PROJECTIONS} | copy.deepcopy(settings)
    model = peft.get_peft_model(model, peft.LoraConfig(**settings))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += spread * torch.randn_like(weight)
    return model.eval()


def save_adapter(folder, base, **settings):
    train(load_reference(base), **settings).save_pretrained(folder)
    return folder


def load_with_peft(base, adapter):
    return peft.PeftModel.from_pretrained(load_reference(base), adapter).eval()


def run(base, adapter, **options):
    return answers(load(base, lora_path=adapter, max_length=8, **SAMPLED, **options).generate(PROMPTS[:1]))


def change_settings(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
