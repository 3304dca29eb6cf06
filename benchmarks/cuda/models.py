"""Models with random weights, and a tokenizer in which token n is the word "wn"."""

import dataclasses
import json
import math

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from predictor.model_loader.decoder import Decoder
from predictor.model_loader.families import record
from predictor.model_loader.loading import open_target

# No size is a multiple of a tile, and three query heads share each KV head.
TINY = {
    "hidden_size": 96,
    "intermediate_size": 168,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "vocab_size": 300,
    "max_position_embeddings": 16384,
}
LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 40960,
    "rope_theta": 5e5,
}
# What makes the first of TINY's layers a recurrent one.
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 40,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 20,
}
RECURRENT = {
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET,
}
QWEN3_5_9B = {
    "model_type": "qwen3_5_text",
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "vocab_size": 248320,
    "max_position_embeddings": 40960,
}
STORAGES = {
    "float32": {"dtype": "float32"},
    "bfloat16": {"dtype": "bfloat16"},
    "float16": {"dtype": "float16"},
    "int8": {"quant_type": "weight_only_int8"},
    "int4": {"quant_type": "weight_only_int4"},
}


def text_of(tokens):
    return " ".join(f"w{token}" for token in tokens)


def random_tokens(seed, count, vocabulary=TINY["vocab_size"]):
    return np.random.default_rng(seed).integers(vocabulary, size=count).tolist()


def write_tokenizer(folder, vocabulary):
    tokenizer = Tokenizer(models.WordLevel({f"w{token}": token for token in range(vocabulary)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))


class RandomWeights:
    """bfloat16 of any size, cut from one small pool, so that a large model needs no file."""

    def __init__(self, config):
        self._shapes, self._random = record(config).graph.tensor_shapes(), np.random.default_rng(0)
        size = min(1 << 23, 64 * config["vocab_size"] * config["hidden_size"])
        spread = 1.3 / config["hidden_size"] ** 0.5
        self._pool = (spread * self._random.standard_normal(size, np.float32)).astype(ml_dtypes.bfloat16)

    def __contains__(self, name):
        return name in self._shapes

    def __iter__(self):
        return iter(self._shapes)

    def shape(self, name):
        return self._shapes[name]

    def dtype(self, name):
        return "bfloat16"

    def read(self, name, start=0, stop=None):
        rows, *width = self._shapes[name]
        if not width:
            return self._random.uniform(0.7, 1.3, rows).astype(np.float32)
        count = ((rows if stop is None else stop) - start) * math.prod(width)
        first = self._random.integers(len(self._pool) - count)
        return self._pool[first : first + count].reshape(-1, *width)


def random_model(rig, config, storage):
    """A function from options to a predictor. All that it makes share one model's weights."""
    folder, config = rig.folder / "random", {"model_type": "llama"} | config
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    save_file({}, folder / "model.safetensors")
    write_tokenizer(folder, config["vocab_size"])
    checkpoint = dataclasses.replace(open_target(str(folder)), weights=RandomWeights(config))
    model = Decoder(checkpoint, rig.ops, **STORAGES[storage])
    return lambda **options: rig.predictor(folder, model, **STORAGES[storage], **options)
