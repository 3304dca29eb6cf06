"""SmolLM3: Llama, with no RoPE in every fourth layer."""

from functools import partial

from predictor.checkpoints.gguf.naming import GgufNaming
from predictor.graph.config import Config
from predictor.graph.config_values import invalid
from predictor.graph.family import Family
from predictor.graph.graph import Graph
from predictor.graph.weights import Weights
from predictor.models import llama
from predictor.ops.program import Value


def attend(g: Graph, config: Config, layer: Weights, x: Value) -> Value:
    listed = config.get("no_rope_layers")  # despite its name, 1 means that RoPE is used
    if listed is None:
        turns = (layer.layer + 1) % config.size("no_rope_layer_interval", 4) > 0
    elif isinstance(listed, list) and len(listed) >= config.num_layers:
        turns = bool(listed[layer.layer])
    else:
        raise invalid("no_rope_layers", listed, "a list with a 0 or 1 for each layer")
    window = config.window(layer.layer, by_default=config.switch("use_sliding_window") and not turns)
    qkv = llama.project_qkv(g, config, layer, x, config.switch("attention_bias"))
    return g.attention(qkv, config.num_heads, config.rope if turns else config.no_rope, window=window)


FAMILY = Family(
    name="SmolLM3",
    model_type="smollm3",
    architecture="SmolLM3ForCausalLM",
    build=partial(llama.build_with_biases, attend=attend),
    gguf=GgufNaming("smollm3", pairs_rows=True),
    defaults={
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    },
)
