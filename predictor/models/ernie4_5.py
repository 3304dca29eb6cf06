"""ERNIE 4.5: Llama, whose RoPE turns neighbouring values. One setting gives every projection a bias."""

from functools import partial

from predictor.checkpoints.gguf.naming import GgufNaming
from predictor.checkpoints.paddlenlp_naming import PaddleNaming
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
# Those of Baidu's own classes, for Paddle and for PyTorch, where they are not transformers'.
BAIDU_DEFAULTS = {
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "num_key_value_heads": None,
    "head_dim": None,
}
PADDLE = PaddleNaming(
    model_type="ernie",
    read_config=lambda raw: BAIDU_DEFAULTS | raw,
    config_also_in=("modeling_ernie4_5", "modeling_ernie4_5_moe"),
    gate_up="up_gate_proj",
    stacks_qkv=True,
)


def attend(g: Graph, config: Config, layer: Weights, x: Value) -> Value:
    for key, neutral in (
        ("use_rmsnorm", True),
        ("compression_ratio", 1),
        ("scale_qk_coeff", 1),
        ("rope_3d", False),
    ):
        config.expect(key, neutral)
    qkv = llama.project_qkv(g, config, layer, x, config.switch("use_bias"))
    return g.attention(qkv, config.num_heads, config.rope)


feed_forward = partial(llama.feed_forward, bias="use_bias")

FAMILY = Family(
    name="ERNIE-4.5",
    model_type="ernie4_5",
    architecture="Ernie4_5ForCausalLM",
    build=partial(llama.build, attend=attend, feed_forward=feed_forward, out_bias="use_bias"),
    gguf=GgufNaming("ernie4_5"),
    paddle=PADDLE,
    tokenizer_class="Ernie4_5_Tokenizer",
    defaults=DEFAULTS | {"num_key_value_heads": 2, "head_dim": 128},
    rope_style=ROPE,
)
