"""Phi-3 and Phi-4: Llama with fused projections. RoPE may turn only a part of each head."""

from functools import partial
from typing import Any

from predictor.checkpoints.gguf.config import GgufSettings, usual_config
from predictor.checkpoints.gguf.naming import GgufNaming
from predictor.graph.config import Config
from predictor.graph.family import Family
from predictor.graph.graph import Graph
from predictor.graph.rope import RopeStyle
from predictor.graph.weights import Weights
from predictor.models import llama
from predictor.ops.program import Value


def attend(g: Graph, config: Config, layer: Weights, x: Value) -> Value:
    matrix = layer["self_attn.qkv_proj"].matrix(
        (config.num_heads + 2 * config.num_kv_heads) * config.head_dim
    )
    qkv = g.linear(x, matrix, norm=layer["input_layernorm"].rms_norm(config.norm_eps))
    return g.attention(qkv, config.num_heads, config.rope, window=config.window(layer.layer))


def feed_forward(g: Graph, config: Config, layer: Weights, x: Value) -> Value:
    gate_up = layer["mlp.gate_up_proj"].fused_swiglu(config.intermediate_size)
    inner = g.linear(x, gate_up, norm=layer["post_attention_layernorm"].rms_norm(config.norm_eps))
    return g.linear(inner, layer["mlp.down_proj"].matrix(x.width), add=x)


def gguf_config(settings: GgufSettings) -> dict[str, Any]:
    window = settings.take("attention.sliding_window")
    return usual_config(settings, may_be_partial=True) | {"sliding_window": window}


FAMILY = Family(
    name="Phi-3",
    model_type="phi3",
    architecture="Phi3ForCausalLM",
    build=partial(llama.build, attend=attend, feed_forward=feed_forward),
    gguf=GgufNaming(
        "phi3",
        modules={
            "blk.N.attn_qkv": "model.layers.N.self_attn.qkv_proj",
            "blk.N.ffn_up": "model.layers.N.mlp.gate_up_proj",
        },
        read_config=gguf_config,
    ),
    tokenizer_class="LlamaTokenizer",
    defaults={
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    },
    rope_style=RopeStyle(may_be_partial=True, kinds={"su": "longrope", "yarn": "longrope"}),
)
