"""The targets and heads that are recorded, and the steps that each head is taken through."""

from pathlib import Path
from typing import NamedTuple

RECORDED = Path(__file__).with_name("recorded.safetensors")
PROMPT = "A head reads the target's own states."  # a token is a byte
ACCEPTED = (0, 4, 1, 2, 0, 3, 4, 1)  # of each step's draft
BONUS = b"bonus tok"  # the answer's first token, and then each step's last
DEPTH = 4
TOP = 12

SIZES = {"vocab_size": 260, "hidden_size": 64, "intermediate_size": 96, "max_position_embeddings": 512}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-5}
_QWEN3_5 = {"num_hidden_layers": 4, "head_dim": 32, "mtp_num_hidden_layers": 1}
_QWEN3_5 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_QWEN3_5 |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
_QWEN3_5["rope_parameters"] = {"rope_type": "default", "rope_theta": 3000.0, "partial_rotary_factor": 0.25}
_QWEN3_5["rope_parameters"] |= {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_ERNIE = {"num_hidden_layers": 3, "moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 32}
# Each with its model type.
TARGETS = {
    "llama": ("llama", {"num_hidden_layers": 9}),
    "qwen3": ("qwen3", {"num_hidden_layers": 9, "head_dim": 32, "tie_word_embeddings": True}),
    "qwen3_5": ("qwen3_5_text", _QWEN3_5),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 32}),
    "ernie": ("ernie4_5_moe", _ERNIE | {"moe_num_shared_experts": 1, "num_nextn_predict_layers": 1}),
}


class Case(NamedTuple):
    kind: str
    target: str
    settings: dict | None = None  # None for a layer of the target's own checkpoint
    layer: dict | None = None  # of the head's transformer
    left_out: tuple = ()  # tensors that the head then takes from the target


def _layer(model_type, count, **more):
    """A head's RoPE and widths are not its target's."""
    rope = {"rope_type": "default", "rope_theta": 700.0}
    own = {"model_type": model_type, "num_hidden_layers": count, "rope_parameters": rope}
    return SIZES | own | {"head_dim": 16 if model_type == "llama" else 32, "intermediate_size": 128} | more


def _sliding(window):
    kinds = ["sliding_attention", "full_attention", "sliding_attention"]
    return _layer("qwen3", 3, layer_types=kinds, use_sliding_window=True, sliding_window=window)


def _eagle3(target, layer_type, vocabulary, ids=None, left_out=(), **flags):
    settings = {"draft_vocab_size": vocabulary, "eagle_aux_hidden_state_layer_ids": ids, **flags}
    return Case("eagle3", target, settings, _layer(layer_type, 1), left_out)


def _block(kind, vocabulary, block_size, layer=None, **more):
    settings = {"draft_vocab_size": vocabulary, "block_size": block_size, "mask_token_id": 259}
    settings |= {"aux_hidden_state_layer_ids": [1, 4, 7], **more}
    return Case(kind, "qwen3", settings, layer or _layer("qwen3", 2))


def _z_lab(target, ids, layer, on_top, **nested):
    settings = {"dflash_config": {"target_layer_ids": ids, "mask_token_id": 259, **nested}, **on_top}
    return Case(
        "z_lab", target, settings | {"num_target_layers": TARGETS[target][1]["num_hidden_layers"]}, layer
    )


CASES = {
    "eagle3": _eagle3("llama", "llama", 96),
    "eagle3_normed": _eagle3("llama", "llama", 96, [0, 3, 8], norm_before_residual=True, norm_before_fc=True),
    "eagle3_1": _eagle3(
        "qwen3", "llama", 96, [1, 5, 7], ("embed_tokens.weight",), fc_norm=True, norm_output=True
    ),
    "eagle3_qwen3": _eagle3("qwen3", "qwen3", 260, [1, 3, 4, 6, 8]),
    "eagle3_recurrent": _eagle3("qwen3_5", "llama", 96, [1, 2, 3]),
    "z_lab": _z_lab("qwen3", [0, 3, 6], _layer("qwen3", 2), {"block_size": 6}),
    "z_lab_sliding": _z_lab("llama", [1, 2, 4, 5, 7], _sliding(12), {}, block_size=5),
    "z_lab_recurrent": _z_lab("qwen3_5", [0, 2], _layer("qwen3", 2), {}, block_size=5),
    "dflash": _block("dflash", 96, 5),
    "dflash_from_anchor": _block("dflash", 260, 4, sample_from_anchor=True),
    "dflash_causal": _block("dflash", 260, 5, _sliding(128)),
    "dflash_sliding": _block("dflash", 260, 5, _sliding(12)),
    "dflash_non_causal": _block("dflash", 260, 5, _sliding(12), sliding_window_non_causal=True),
    "dspark": _block("dspark", 96, 4, markov_rank=32),
    "dspark_whole": _block("dspark", 260, 5, markov_rank=32),
    "dspark_after_anchor": _block(
        "dspark", 96, 5, markov_rank=32, sample_from_anchor=False, confidence_head_with_markov=False
    ),
    "mtp_qwen3_5": Case("qwen_mtp", "qwen3_5"),
    "mtp_qwen3_5_moe": Case("qwen_mtp", "qwen3_5_moe"),
    "mtp_ernie": Case("ernie_mtp", "ernie"),
}
