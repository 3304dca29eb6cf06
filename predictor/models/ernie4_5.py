"""ERNIE 4.5: Llama, whose RoPE turns neighbouring values. One setting gives every projection a bias."""

from functools import partial

from predictor.checkpoints.gguf.naming import GgufNaming
from predictor.graph.config import Config
from predictor.graph.family import Family
from predictor.graph.graph import Graph
from predictor.graph.rope import RopeStyle
from predictor.graph.weights import Weights
from predictor.models import llama
from predictor.ops.program import Value

DEFAULTS = {
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5e5,
    "tie_word_embeddings": True,
}
ROPE = RopeStyle(is_interleaved=True)


def attend(g: Graph, config: Config, layer: Weights, x: Value) -> Value:
    qkv = llama.project_qkv(g, config, layer, x, config.switch("use_bias"))
    return g.attention(qkv, config.num_heads, config.rope)


feed_forward = partial(llama.feed_forward, bias="use_bias")

FAMILY = Family(
    name="ERNIE-4.5",
    model_type="ernie4_5",
    architecture="Ernie4_5ForCausalLM",
    build=partial(llama.build, attend=attend, feed_forward=feed_forward, out_bias="use_bias"),
    gguf=GgufNaming("ernie4_5"),
    tokenizer_class="Ernie4_5_Tokenizer",
    defaults=DEFAULTS | {"num_key_value_heads": 2, "head_dim": 128},
    rope_style=ROPE,
)
