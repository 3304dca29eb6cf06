"""Qwen3.5 in GGUF files, dense and MoE."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from predictor.checkpoints.gguf.config import GgufSettings, expert_config, usual_config
from predictor.checkpoints.gguf.naming import GgufNaming, Layout, Moved, less_one

# Our key, for the converter's order of value heads: h goes with key head h mod Hk, and not floor(h Hk / Hv).
TILED = "linear_value_heads_are_tiled"

_MOST_CHANNELS = 2**19  # `layout` lists them, and may run before `build` has checked the sizes
_DELTA_NET = {
    "attn_qkv": "in_proj_qkv",
    "attn_gate": "in_proj_z",
    "ssm_beta": "in_proj_b",
    "ssm_alpha": "in_proj_a",
    "ssm_conv1d": "conv1d",
    "ssm_a": "A_log",
    "ssm_dt.bias": "dt_bias",
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
}
_MTP = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "shared_head_norm": "norm",
    "embed_tokens": "embed_tokens",
    "shared_head_head": "lm_head",
}
_MODULES = {
    "blk.N.post_attention_norm": "model.layers.N.post_attention_layernorm",
    **{f"blk.N.{own}": f"model.layers.N.linear_attn.{theirs}" for own, theirs in _DELTA_NET.items()},
    **{f"blk.N.nextn.{own}": f"mtp.{theirs}" for own, theirs in _MTP.items()},
}


def dense_config(settings: GgufSettings) -> dict[str, Any]:
    blocks, mtp_layers = settings.size("block_count"), settings.take("nextn_predict_layers", 0)
    if type(mtp_layers) is not int or mtp_layers not in (0, 1):  # the names of a second's parts would clash
        raise settings.unsupported("nextn_predict_layers", mtp_layers)
    settings.put("block_count", blocks - mtp_layers)
    settings.take("rope.dimension_sections")  # for text, every section has the same position
    heads, values = settings.size("ssm.time_step_rank"), settings.size("ssm.inner_size")
    key_heads, key_dim = settings.size("ssm.group_count"), settings.size("ssm.state_size")
    if values % heads or values > _MOST_CHANNELS:
        raise settings.unsupported("ssm.inner_size", values)
    if key_heads * key_dim > _MOST_CHANNELS:
        raise settings.unsupported("ssm.state_size", key_dim)
    config = usual_config(settings, may_be_partial=True) | {
        "partial_rotary_factor": 1.0,  # unless the file says
        "full_attention_interval": settings.size("full_attention_interval", 4),
        "linear_conv_kernel_dim": settings.size("ssm.conv_kernel"),
        "linear_num_key_heads": key_heads,
        "linear_key_head_dim": key_dim,
        "linear_num_value_heads": heads,
        "linear_value_head_dim": values // heads,
        "mtp_num_hidden_layers": mtp_layers,
        TILED: True,
    }
    if (recurs := settings.take("attention.recurrent_layers")) is not None:
        if not isinstance(recurs, list) or len(recurs) != blocks:
            raise settings.unsupported("attention.recurrent_layers", recurs)
        types = ["linear_attention" if own else "full_attention" for own in recurs]
        config["layer_types"] = types[: blocks - mtp_layers]
    return config


def moe_config(settings: GgufSettings) -> dict[str, Any]:
    shared = settings.rows("ffn_up_shexp", "expert_shared_feed_forward_length")
    settings.put("feed_forward_length", 1)  # no layer is dense, and files may lack it
    experts = expert_config(settings, "num_experts") | {"shared_expert_intermediate_size": shared}
    return dense_config(settings) | experts


def layout(config: Mapping[str, Any]) -> Layout:
    keys = ("num_key_heads", "key_head_dim", "num_value_heads", "value_head_dim")
    return _layout(*(int(config[f"linear_{key}"]) for key in keys))


@functools.lru_cache(1)
def _layout(key_heads: int, key_dim: int, heads: int, dim: int) -> Layout:
    keys = 2 * key_heads * key_dim  # the queries and keys, which lie before the values
    joined = {
        "attn_qkv_gate": ("attn_qkv", "attn_gate", keys + heads * dim),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha", heads),
    }
    if heads == key_heads or heads % key_heads:  # `build` refuses the second
        return Layout(joined)
    of_heads = np.arange(heads).reshape(key_heads, -1).T.ravel()
    of_values = np.arange(heads * dim).reshape(heads, dim)[of_heads].ravel()
    of_channels = np.concatenate([np.arange(keys), keys + of_values])
    moved = {
        **dict.fromkeys(["in_proj_qkv.weight", "conv1d.weight"], Moved(0, of_channels)),
        **dict.fromkeys(["in_proj_b.weight", "in_proj_a.weight", "A_log", "dt_bias"], Moved(0, of_heads)),
        "in_proj_z.weight": Moved(0, of_values),
        "out_proj.weight": Moved(1, of_values),
    }
    return Layout(joined, {f"linear_attn.{name}": own for name, own in moved.items()})


DENSE = GgufNaming(
    "qwen35",
    modules=_MODULES,
    read_config=dense_config,
    restores={r".*(?<!ssm_)norm\.weight": less_one, r".*\.ssm_a": lambda decay: np.log(-decay)},
    layout=layout,
)
MOE = replace(DENSE, architecture="qwen35moe", read_config=moe_config)
