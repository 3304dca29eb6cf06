"""GPT-2: learnt positions in place of RoPE, LayerNorm, biases, and a GELU MLP without a gate."""

from typing import Any

from predictor.checkpoints.gguf.config import GgufSettings, sizes_config
from predictor.checkpoints.gguf.naming import GgufNaming
from predictor.graph.config import Config
from predictor.graph.family import Family
from predictor.graph.graph import POSITIONS, Graph
from predictor.graph.weights import Weights


def build(g: Graph, config: Config, w: Weights) -> None:
    config.expect("activation_function", "gelu_new", "gelu_pytorch_tanh", "gelu_fast")
    config.expect("add_cross_attention", False)
    config.expect("num_key_value_heads", config.num_heads)
    hidden, epsilon = config.hidden_size, config.norm_eps
    x = g.embed(w["model.embed_tokens"].matrix(config.vocab_size), hidden)
    x = g.add(x, g.embed(w["model.wpe"].matrix(config.context_length, keeps_type=True), hidden, POSITIONS))
    for layer in w["model.layers"].layers(config.num_layers):
        scale = config.head_dim**-0.5 if config.switch("scale_attn_weights", default=True) else 1
        scale /= layer.layer + 1 if config.switch("scale_attn_by_inverse_layer_idx") else 1
        norm = layer["ln_1"].layer_norm(epsilon)
        qkv = g.linear(x, layer["attn.c_attn"].matrix(3 * hidden), norm=norm, bias=True)
        mixed = g.attention(qkv, config.num_heads, config.no_rope, scale=scale)
        x = g.linear(mixed, layer["attn.c_proj"].matrix(hidden), bias=True, add=x)
        up = layer["mlp.c_fc"].matrix(config.size("intermediate_size", 4 * hidden))
        inner = g.gelu(g.linear(x, up, norm=layer["ln_2"].layer_norm(epsilon), bias=True))
        x = g.linear(inner, layer["mlp.c_proj"].matrix(hidden), bias=True, add=x)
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
