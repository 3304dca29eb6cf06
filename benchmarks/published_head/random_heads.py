"""Heads of the published shapes with random weights, in the layout of `speculators`.

A head's layers have its target's sizes, as the published ones do.
"""

import json

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

DRAFT_VOCABULARY, BLOCK_LAYERS, MARKOV_RANK = 32000, 5, 256
LONGEST_CHAIN = 7
# By name: the settings. A block drafts that chain, as in the published comparison.
HEADS = {
    "EAGLE-3": {"speculators_model_type": "eagle3"},
    "DFlash": {"speculators_model_type": "dflash", "block_size": LONGEST_CHAIN + 1},
    "DSpark": {"speculators_model_type": "dspark", "block_size": LONGEST_CHAIN, "markov_rank": MARKOV_RANK},
}


def random_head(folder, name, target, quant_type):
    """Writes one, and gives the options that load it. `target` is the loaded model's config."""
    settings, hidden, vocabulary = dict(HEADS[name]), target.hidden_size, target.vocab_size
    is_eagle = name == "EAGLE-3"
    layer = {
        "model_type": "llama" if is_eagle else "qwen3",
        "num_hidden_layers": 1 if is_eagle else BLOCK_LAYERS,
        "num_attention_heads": target.num_heads,
        "num_key_value_heads": target.num_kv_heads,
        "max_position_embeddings": target.context_length,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
    }
    layer |= {
        key: getattr(target, key) for key in ("hidden_size", "intermediate_size", "head_dim", "vocab_size")
    }
    shapes = {"norm.weight": (hidden,)}
    for index in range(layer["num_hidden_layers"]):
        shapes |= {f"layers.{index}.{part}.weight": own for part, own in _layer(target, is_eagle).items()}
    if is_eagle:
        kept = min(DRAFT_VOCABULARY, vocabulary // 2)
        settings |= {"draft_vocab_size": kept}
        shapes |= {"fc.weight": (hidden, 3 * hidden), "lm_head.weight": (kept, hidden)}
        maps = {"d2t": np.zeros(kept, np.int64), "t2d": np.arange(vocabulary) < kept}
    else:
        ids = np.linspace(2, target.num_layers - 2, BLOCK_LAYERS).round().astype(int).tolist()
        settings |= {"draft_vocab_size": vocabulary, "aux_hidden_state_layer_ids": ids, "mask_token_id": 0}
        shapes |= {"fc.weight": (hidden, len(ids) * hidden), "hidden_norm.weight": (hidden,)}
        maps = {}
    if name == "DSpark":
        settings |= dict.fromkeys(("sample_from_anchor", "enable_confidence_head"), True)
        settings |= {"confidence_head_with_markov": True}
        shapes |= {f"markov_head.markov_w{number}.weight": (vocabulary, MARKOV_RANK) for number in (1, 2)}
        shapes |= {
            "confidence_head.proj.weight": (1, hidden + MARKOV_RANK),
            "confidence_head.proj.bias": (1,),
        }
    folder.mkdir(parents=True, exist_ok=True)
    config = settings | {"transformer_layer_config": layer}
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    save_file(
        {tensor: _random(tensor, shape) for tensor, shape in shapes.items()} | maps,
        folder / "model.safetensors",
    )
    options = {"draft_model_name_or_path": str(folder), "draft_model_quant_type": quant_type}
    return options | {"speculate_method": "draft_head"}


def write_mtp_layer(path, target):
    """That of a dense Qwen3.5, alone in a safetensors file."""
    hidden, parts = target.hidden_size, _layer(target, is_eagle=False)
    parts["self_attn.q_proj"] = (2 * target.num_heads * target.head_dim, hidden)  # with the gates
    shapes = {f"layers.0.{part}": shape for part, shape in parts.items()} | {"fc": (hidden, 2 * hidden)}
    shapes |= dict.fromkeys(("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"), (hidden,))
    save_file({f"mtp.{name}.weight": _random(name, shape) for name, shape in shapes.items()}, path)


def _layer(target, is_eagle):
    hidden, inner, width = target.hidden_size, target.intermediate_size, target.head_dim
    inputs = 2 * hidden if is_eagle else hidden
    shapes = {
        "self_attn.q_proj": (target.num_heads * width, inputs),
        "self_attn.k_proj": (target.num_kv_heads * width, inputs),
        "self_attn.v_proj": (target.num_kv_heads * width, inputs),
        "self_attn.o_proj": (hidden, target.num_heads * width),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
    }
    head_norms = dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), (width,))
    return shapes | ({"hidden_norm": (hidden,)} if is_eagle else head_norms)


def _random(name, shape):
    """A short run of values is repeated, which is quicker. Its length is a prime, so rows differ."""
    if len(shape) == 1:
        return np.ones(shape, ml_dtypes.bfloat16)
    run = np.random.default_rng(list(name.encode())).standard_normal(200_003, np.float32) / shape[1] ** 0.5
    return np.resize(run.astype(ml_dtypes.bfloat16), shape)
