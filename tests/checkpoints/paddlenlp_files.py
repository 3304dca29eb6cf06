"""Rewrites a tiny model in PaddleNLP's layouts. tests/paddlenlp has the same from PaddleNLP itself."""

import json
import pickle

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

from tests.tiny_model import write_tiny_model


def write_paddlenlp_model(folder, *, kind="pdparams", shards=1, fused=False, prefix="llama", **settings):
    """Returns the tensors as transformers has them."""
    write_tiny_model(folder, **settings)
    config = json.loads((folder / "config.json").read_text())
    original = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    tensors = _fuse(original, config) if fused else original
    state = {}
    for name, array in tensors.items():
        array = array if "embed_tokens" in name else np.ascontiguousarray(array.T)
        array = array.view(np.uint16) if array.dtype == ml_dtypes.bfloat16 else array
        state[name.replace("model.", f"{prefix}.", 1)] = array
    if config["tie_word_embeddings"]:
        state["lm_head.weight"] = state[f"{prefix}.embed_tokens.weight"]
    stem = "model_state" if kind == "pdparams" else "model"
    weight_map = {}
    for shard in range(shards):
        path = folder / (f"{stem}-{shard + 1:05d}-of-{shards:05d}.{kind}" if shards > 1 else f"{stem}.{kind}")
        own = {name: state[name] for name in list(state)[shard::shards]}
        if kind == "pdparams":
            path.write_bytes(pickle.dumps(own, 4))
        else:
            save_file(own, path, metadata={"format": "np"})
        weight_map |= dict.fromkeys(own, path.name)
    if shards > 1:
        (folder / f"{stem}.{kind}.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return original


def _fuse(tensors, config):
    tensors, hidden = dict(tensors), config["hidden_size"]
    for layer in range(config["num_hidden_layers"]):
        attention, mlp = (f"model.layers.{layer}.{part}.{{}}_proj.weight" for part in ("self_attn", "mlp"))
        by_head = [
            tensors.pop(attention.format(part)).reshape(config["num_key_value_heads"], -1, hidden)
            for part in "qkv"
        ]
        tensors[attention.format("qkv")] = np.concatenate(by_head, axis=1).reshape(-1, hidden)
        halves = [tensors.pop(mlp.format(part)) for part in ("gate", "up")]
        tensors[mlp.format("gate_up_fused")] = np.concatenate(halves)
    return tensors


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
