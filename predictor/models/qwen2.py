"""Qwen2 and 2.5: Llama, with a bias on queries, keys and values. Upper layers may have a window."""

from functools import partial

from predictor.checkpoints.gguf.naming import GgufNaming
from predictor.graph.config import Config
from predictor.graph.family import Family
from predictor.graph.graph import Graph
from predictor.graph.weights import Weights
from predictor.models import llama
from predictor.ops.program import Value

DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


def window(config: Config, layer: Weights) -> int:
    is_on = config.switch("use_sliding_window")
    return config.window(
        layer.layer, is_on, is_on and layer.layer >= config.size("max_window_layers", least=0)
    )


def attend(g: Graph, config: Config, layer: Weights, x: Value) -> Value:
    config.get("attention_bias")  # PaddleNLP writes it, to no effect
    qkv = llama.project_qkv(g, config, layer, x, bias=True)
    return g.attention(qkv, config.num_heads, config.rope, window=window(config, layer))


FAMILY = Family(
    name="Qwen2",
    model_type="qwen2",
    architecture="Qwen2ForCausalLM",
    build=partial(llama.build, attend=attend),
    gguf=GgufNaming("qwen2"),
    tokenizer_class="Qwen2Tokenizer",
    defaults=DEFAULTS,
    renamed_in=("modeling_sdlm",),
)
