"""Qwen3: Qwen2 without the bias, and with QK-norm, an RMSNorm of each query and key head before RoPE."""

from functools import partial

from predictor.checkpoints.gguf.naming import GgufNaming
from predictor.graph.config import Config
from predictor.graph.family import Family
from predictor.graph.graph import Graph
from predictor.graph.weights import Weights
from predictor.models import llama, qwen2
from predictor.ops.program import Value


def attend(g: Graph, config: Config, layer: Weights, x: Value) -> Value:
    return g.attention(
        llama.project_qkv(g, config, layer, x),
        config.num_heads,
        config.rope,
        query_norm=layer["self_attn.q_norm"].rms_norm(config.norm_eps),
        key_norm=layer["self_attn.k_norm"].rms_norm(config.norm_eps),
        window=qwen2.window(config, layer),
    )


FAMILY = Family(
    name="Qwen3",
    model_type="qwen3",
    architecture="Qwen3ForCausalLM",
    build=partial(llama.build, attend=attend),
    gguf=GgufNaming("qwen3"),
    tokenizer_class="Qwen2Tokenizer",
    defaults=qwen2.DEFAULTS | {"head_dim": 128},
)
