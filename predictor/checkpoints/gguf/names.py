"""GGUF's names for a model's modules, each with transformers' name for it."""

from predictor.checkpoints.base import EMBEDDING, OUTPUT

TABLES = {"token_embd": EMBEDDING, "output": OUTPUT}
# These follow "blk.N." and "model.layers.N.".
PROJECTIONS = {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
NORMS = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
}
# Those whose outputs meet the rotary embedding, and so may be stored in pairs.
ROTATED = ("attn_q", "attn_k", "attn_q_norm", "attn_k_norm")
