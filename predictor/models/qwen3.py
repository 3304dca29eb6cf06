"""Qwen3: Qwen2 without the bias, and with QK-norm, an RMSNorm of each query and key head before RoPE."""

from collections.abc import Callable
from functools import partial

from predictor.checkpoints.gguf.naming import GgufNaming
from predictor.graph.config import Config
from predictor.graph.family import Family
from predictor.graph.graph import Graph
from predictor.graph.weights import Weights
from predictor.models import llama, qwen2
from predictor.ops.program import Value


def attend(
    g: Graph,
    config: Config,
    layer: Weights,
    x: Value,
    window: Callable[[Config, Weights], int] = qwen2.window,
) -> Value:
    return g.attention(
        llama.project_qkv(g, config, layer, x, config.switch("attention_bias")),
        config.num_heads,
        config.rope,
        query_norm=layer["self_attn.q_norm"].rms_norm(config.norm_eps),
        key_norm=layer["self_attn.k_norm"].rms_norm(config.norm_eps),
        window=window(config, layer),
    )


FAMILY = Family(
    name="Qwen3",
    model_type="qwen3",
    architecture="Qwen3ForCausalLM",
    build=partial(llama.build, attend=attend, out_bias="attention_bias"),
    gguf=GgufNaming("qwen3"),
    tokenizer_class="Qwen2Tokenizer",
    defaults=qwen2.DEFAULTS | {"head_dim": 128},
)
