"""Writes the targets and heads of the recordings: their configs and tensor names are stored, and their
weights come from seeds.
"""

import json
import zlib
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save_file

from tests.tiny_model import write_tiny_model

FOLDERS = Path(__file__).with_name("folders.json")
VOCABULARY = 260


class Files(NamedTuple):
    config: dict
    tensors: dict

    def write(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config, indent=1))
        save_file(self.tensors, folder / "model.safetensors", metadata={"format": "pt"})
        return folder

    def write_with_tokenizer(self, folder):
        (write_tiny_model(folder) / "generation_config.json").unlink()
        return self.write(folder)


@cache
def _stored():
    return json.loads(FOLDERS.read_text())


def stored_files(name):
    return seeded_files(name, **_stored()[name])


def seeded_files(name, config, shapes):
    tensors = {tensor: _seeded(f"{name} {tensor}", shape) for tensor, shape in shapes.items()}
    if "d2t" in shapes:
        kept = np.sort(np.argsort(tensors["t2d"], kind="stable")[: shapes["d2t"][0]])
        tensors |= {"d2t": kept - np.arange(len(kept)), "t2d": np.isin(np.arange(VOCABULARY), kept)}
    return Files(json.loads(json.dumps(config)), tensors)


def _seeded(name, shape):
    """Values that bfloat16 holds exactly. RandomState's stream is frozen, and a Generator's is not."""
    random = np.random.RandomState(zlib.crc32(name.encode()))
    if len(shape) == 1 or "correction" in name:
        adds_one = name.startswith("qwen3_5") and "norm" in name and "linear_attn" not in name
        values = random.uniform(0.5, 1.5, shape) - adds_one
    else:  # sharp attention and peaked logits, so that every input matters
        gain = 2.0 if any(part in name for part in ("lm_head", "embed", "markov")) else 1.3
        values = random.standard_normal(shape) * gain / shape[-1] ** 0.5
    return (values.astype(np.float32).view(np.uint32) & 0xFFFF0000).view(np.float32)
