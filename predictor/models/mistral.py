"""Mistral: Llama, with sliding-window attention."""

from functools import partial
from typing import Any

from predictor.checkpoints.gguf.config import GgufSettings, usual_config
from predictor.checkpoints.gguf.naming import GgufNaming
from predictor.graph.config import Config
from predictor.graph.family import Family
from predictor.graph.graph import Graph
from predictor.graph.weights import Weights
from predictor.models import llama
from predictor.ops.program import Value


def attend(g: Graph, config: Config, layer: Weights, x: Value) -> Value:
    qkv = llama.project_qkv(g, config, layer, x)
    return g.attention(qkv, config.num_heads, config.rope, window=config.window(layer.layer))


def gguf_config(settings: GgufSettings) -> dict[str, Any]:
    """GGUF calls it llama too, and only the window tells the two apart."""
    window = settings.take("attention.sliding_window")
    return usual_config(settings) | {"sliding_window": window}


FAMILY = Family(
    name="Mistral",
    model_type="mistral",
    architecture="MistralForCausalLM",
    build=partial(llama.build, attend=attend),
    gguf=GgufNaming("llama", pairs_rows=True, read_config=gguf_config),
    tokenizer_class="LlamaTokenizer",
    defaults={"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
)
