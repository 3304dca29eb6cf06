"""Random adapters that `peft` itself saves, and some in forms that it no longer writes."""

import copy
import json
import re

import numpy as np
import peft
import torch
from safetensors.numpy import load_file, save_file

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


def write_adapter(folder, tensors, **settings):
    peft.LoraConfig(r=4, lora_alpha=6, **settings).save_pretrained(folder)
    save_file({key: np.ascontiguousarray(value) for key, value in tensors.items()}, folder / WEIGHTS)
    return folder


def random_halves(base, pattern):
    """For each of the checkpoint's own modules that match, as peft had them with transformers 4."""
    rng = np.random.default_rng(0)
    for name, weight in load_file(base / "model.safetensors").items():
        if re.search(pattern, name):
            halves = (rng.normal(0, 0.1, shape) for shape in [(4, weight.shape[1]), (len(weight), 4)])
            yield name.removesuffix(".weight"), *(half.astype(np.float32) for half in halves)


def write_halves(folder, halves, **settings):
    tensors = {
        f"base_model.model.{name}.lora_{half}.weight": own
        for name, *both in halves
        for half, own in zip("AB", both, strict=True)
    }
    return write_adapter(folder, tensors, **settings)


def load_with_peft(base, adapter):
    return peft.PeftModel.from_pretrained(load_reference(base), adapter).eval()


def run(base, adapter, **options):
    return answers(load(base, lora_path=adapter, max_length=8, **SAMPLED, **options).generate(PROMPTS[:1]))


def change_settings(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
