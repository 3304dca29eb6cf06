"""GPT-2: learnt positions in place of RoPE, LayerNorm, biases, and a GELU MLP without a gate."""

from typing import Any

from predictor.checkpoints.gguf.config import GgufSettings, sizes_config
from predictor.checkpoints.gguf.naming import GgufNaming
from predictor.graph.config import Config
from predictor.graph.config_values import invalid
from predictor.graph.family import Family
from predictor.graph.graph import POSITIONS, Graph
from predictor.graph.weights import NormWeight, Weights
from predictor.models import gpt2_paddlenlp
from predictor.ops.program import Value


def attend(g: Graph, config: Config, layer: Weights, x: Value, norm: NormWeight | None) -> Value:
    scale = config.head_dim**-0.5 if config.switch("scale_attn_weights", default=True) else 1
    scale /= layer.layer + 1 if config.switch("scale_attn_by_inverse_layer_idx") else 1
    scale *= config.positive("scale_qk_coeff", 1) ** 0.5
    if config.switch("separate_qkv"):
        matrix = layer["attn"].stacked(q_proj=x.width, k_proj=x.width, v_proj=x.width)
    else:
        matrix = layer["attn.c_attn"].matrix(3 * x.width)
    qkv = g.linear(x, matrix, norm=norm, bias=True)
    mixed = g.attention(qkv, config.num_heads, config.no_rope, scale=scale)
    return g.linear(mixed, layer["attn.c_proj"].matrix(x.width), bias=True, add=x)


def feed_forward(g: Graph, config: Config, layer: Weights, x: Value, norm: NormWeight | None) -> Value:
    up = layer["mlp.c_fc"].matrix(config.size("intermediate_size", 4 * x.width))
    inner = g.gelu(g.linear(x, up, norm=norm, bias=True))
    return g.linear(inner, layer["mlp.c_proj"].matrix(x.width), bias=True, add=x)


def build(g: Graph, config: Config, w: Weights) -> None:
    """Only PaddleNLP's GPT has `normalize_before`, `scale_qk_coeff` and `separate_qkv`."""
    config.expect("activation_function", "gelu_new", "gelu_pytorch_tanh", "gelu_fast")
    config.expect("add_cross_attention", False)
    config.expect("num_key_value_heads", config.num_heads)
    if config.num_heads * config.head_dim != config.hidden_size:
        raise invalid("head_dim", config.head_dim, "hidden_size over num_attention_heads")
    hidden, epsilon = config.hidden_size, config.norm_eps
    x = g.embed(w["model.embed_tokens"].matrix(config.vocab_size), hidden)
    x = g.add(x, g.embed(w["model.wpe"].matrix(config.context_length, keeps_type=True), hidden, POSITIONS))
    for layer in w["model.layers"].layers(config.num_layers):
        for branch, module in (attend, "ln_1"), (feed_forward, "ln_2"):
            norm = layer[module].layer_norm(epsilon)
            if config.switch("normalize_before", default=True):
                x = branch(g, config, layer, x, norm)
            else:
                x = g.norm(branch(g, config, layer, x, None), norm)
        g.tap(x)
    g.logits(x, w["lm_head"].matrix(config.vocab_size), norm=w["model.norm"].layer_norm(epsilon))


def gguf_config(settings: GgufSettings) -> dict[str, Any]:
    return sizes_config(settings) | {"rms_norm_eps": settings.require("attention.layer_norm_epsilon")}


FAMILY = Family(
    name="GPT-2",
    model_type="gpt2",
    architecture="GPT2LMHeadModel",
    build=build,
    renames={
        r"^transformer\.": "",
        r"^wte\.": "model.embed_tokens.",
        r"^wpe\.": "model.wpe.",
        r"^h\.": "model.layers.",
        r"^ln_f\.": "model.norm.",
    },
    transposed=r".*\.c_(attn|proj|fc)\.weight",
    unused=(r".*\.attn\.bias",),  # the causal mask
    gguf=GgufNaming(
        "gpt2",
        modules={
            "position_embd": "model.wpe",
            "blk.N.attn_norm": "model.layers.N.ln_1",
            "blk.N.attn_qkv": "model.layers.N.attn.c_attn",
            "blk.N.attn_output": "model.layers.N.attn.c_proj",
            "blk.N.ffn_norm": "model.layers.N.ln_2",
            "blk.N.ffn_up": "model.layers.N.mlp.c_fc",
            "blk.N.ffn_down": "model.layers.N.mlp.c_proj",
        },
        read_config=gguf_config,
    ),
    paddle=gpt2_paddlenlp.NAMING,
    tokenizer_class="GPT2Tokenizer",
    defaults={"n_positions": 1024, "layer_norm_epsilon": 1e-5, "tie_word_embeddings": True},
    aliases={
        "hidden_size": "n_embd",
        "intermediate_size": "n_inner",
        "num_hidden_layers": "n_layer",
        "num_attention_heads": "n_head",
        "max_position_embeddings": "n_positions",
        "rms_norm_eps": "layer_norm_epsilon",
    },
)
