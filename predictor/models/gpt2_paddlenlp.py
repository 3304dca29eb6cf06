"""PaddleNLP's GPT, which is GPT-2's network under other names."""

from typing import Any

from predictor.checkpoints.base import EMBEDDING
from predictor.checkpoints.paddlenlp_naming import PaddleNaming
from predictor.graph.config_values import unsupported

# All that its layers read, with their defaults. They ignore `hidden_act` and `layer_norm_eps`.
_SETTINGS = {
    "vocab_size": 50304,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "max_position_embeddings": 512,
    "normalize_before": True,
    "scale_qk_coeff": 1.0,
}
_PREFERRED_KEYS = {
    "hidden_size": "n_embd",
    "intermediate_size": "n_inner",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "max_position_embeddings": "n_positions",
}


def _read_config(raw: dict[str, Any]) -> dict[str, Any]:
    inner = raw.get("init_args")  # PaddleNLP 2 kept the settings there
    for own in inner if isinstance(inner, list) else ():
        raw = own | raw if isinstance(own, dict) else raw
    if raw.get("hidden_activation") not in (None, "gelu"):
        raise unsupported("hidden_activation", raw["hidden_activation"])
    config = {key: raw.get(key, default) for key, default in _SETTINGS.items()}
    config |= {key: raw[other] for key, other in _PREFERRED_KEYS.items() if raw.get(other)}
    return config | {"tie_word_embeddings": True, "separate_qkv": True}


NAMING = PaddleNaming(
    model_type="gpt",
    architectures=("GPTForCausalLM", "GPTModel", "GPTLMHeadModel", "GPTForPretraining", "GPTForGeneration"),
    read_config=_read_config,
    renames={
        r"^(model\.)?embeddings\.word_embeddings\.": f"{EMBEDDING}.",
        r"^(model\.)?embeddings\.position_embeddings\.": "model.wpe.",
        r"^(model\.)?decoder\.": "model.",
        r"^lm_head\.decoder_weight": "lm_head.weight",
        r"\.self_attn\.out_proj\.": ".attn.c_proj.",
        r"\.self_attn\.": ".attn.",
        r"\.norm([12])\.": r".ln_\1.",
        r"\.linear1\.": ".mlp.c_fc.",
        r"\.linear2\.": ".mlp.c_proj.",
    },
    tables=(EMBEDDING, "model.wpe"),
)
