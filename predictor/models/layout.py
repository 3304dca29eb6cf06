"""The modules that a config implies, under transformers' names, and how they join into matrices."""

from predictor.checkpoints.base import EMBEDDING, OUTPUT
from predictor.models.config import ModelConfig
from predictor.models.matrices import Joined

FINAL_NORM = "model.norm.weight"


def layer_matrices(config: ModelConfig, index: int) -> list[Joined]:
    """qkv, attention_out, gate_up and down."""
    attention, mlp = f"model.layers.{index}.self_attn.", f"model.layers.{index}.mlp."
    hidden, inner = config.hidden_size, config.intermediate_size
    queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
    qkv = {attention + "q_proj": queries, attention + "k_proj": keys, attention + "v_proj": keys}
    return [
        Joined(qkv, hidden),
        Joined({attention + "o_proj": hidden}, queries),
        Joined({mlp + "gate_proj": inner, mlp + "up_proj": inner}, hidden, gated=True),
        Joined({mlp + "down_proj": hidden}, inner),
    ]


def layer_vectors(config: ModelConfig, index: int) -> dict[str, dict[str, int]]:
    """For each float32 field of a Layer, the tensors that it joins, with their lengths."""
    layer = f"model.layers.{index}."
    vectors = {
        "attention_norm": {layer + "input_layernorm.weight": config.hidden_size},
        "mlp_norm": {layer + "post_attention_layernorm.weight": config.hidden_size},
    }
    if config.family.qkv_bias:
        qkv = layer_matrices(config, index)[0]
        vectors["qkv_bias"] = {f"{module}.bias": rows for module, rows in qkv.modules.items()}
    if config.family.head_norms:
        vectors["query_norm"] = {layer + "self_attn.q_norm.weight": config.head_dim}
        vectors["key_norm"] = {layer + "self_attn.k_norm.weight": config.head_dim}
    return vectors


def table(config: ModelConfig, module: str) -> Joined:
    return Joined({module: config.vocab_size}, config.hidden_size)


def all_matrices(config: ModelConfig) -> list[Joined]:
    """In the order of use, but for the embedding, which is last since a pass reads little of it."""
    layers = [joined for index in range(config.num_layers) for joined in layer_matrices(config, index)]
    return [*layers, table(config, OUTPUT), table(config, EMBEDDING)]


def tensor_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """Every tensor. A tied table is there under both its names."""
    shapes: dict[str, tuple[int, ...]] = {}
    for index in range(config.num_layers):
        for lengths in layer_vectors(config, index).values():
            shapes |= {name: (length,) for name, length in lengths.items()}
    for joined in all_matrices(config):
        shapes |= {f"{module}.weight": (rows, joined.inputs) for module, rows in joined.modules.items()}
    return shapes | {FINAL_NORM: (config.hidden_size,)}
