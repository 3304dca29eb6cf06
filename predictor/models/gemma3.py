"""Gemma 3: Gemma 2 with QK-norm for the scores' cap. Five layers in six slide, with their own RoPE."""

from functools import partial
from typing import Any

from predictor.checkpoints.gguf.config import GgufSettings
from predictor.checkpoints.gguf.naming import GgufNaming
from predictor.graph.config import Config
from predictor.graph.family import Family
from predictor.graph.graph import Graph
from predictor.graph.rope import RopeStyle
from predictor.graph.weights import Weights
from predictor.models import gemma2
from predictor.ops.program import Value


def attend(g: Graph, config: Config, layer: Weights, qkv: Value) -> Value:
    slides = (layer.layer + 1) % config.size("sliding_window_pattern", 6) > 0
    window = config.window(layer.layer, by_default=slides)
    return g.attention(
        qkv,
        config.num_heads,
        config.sliding_rope if window else config.rope,
        query_norm=gemma2.norm(config, layer["self_attn.q_norm"]),
        key_norm=gemma2.norm(config, layer["self_attn.k_norm"]),
        window=window,
        scale=config.positive("query_pre_attn_scalar") ** -0.5,
    )


def gguf_config(settings: GgufSettings) -> dict[str, Any]:
    config = gemma2.shared_gguf_config(settings, layers_of_27b=62, period=6)
    return config | {"rope_local_base_freq": settings.take("rope.freq_base_swa")}


FAMILY = Family(
    name="Gemma3",
    model_type="gemma3_text",
    architecture="Gemma3ForCausalLM",
    build=partial(gemma2.build, attend=attend),
    gguf=GgufNaming(
        "gemma3", modules=gemma2.GGUF_MODULES, read_config=gguf_config, restores=gemma2.GGUF_RESTORES
    ),
    tokenizer_class="GemmaTokenizer",
    defaults=gemma2.DEFAULTS | {"vocab_size": 262208, "max_position_embeddings": 131072, "rope_theta": 1e6},
    rope_style=RopeStyle(by_layer_type=True),
)
