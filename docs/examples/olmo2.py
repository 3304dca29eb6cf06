"""OLMo 2: RMSNorm after each branch and not before it, and of all queries and all keys at once."""

from predictor.checkpoints.gguf.naming import GgufNaming
from predictor.graph.config import Config
from predictor.graph.family import Family
from predictor.graph.graph import Graph
from predictor.graph.weights import Weights


def build(g: Graph, config: Config, w: Weights) -> None:
    hidden, epsilon = config.hidden_size, config.norm_eps
    queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
    x = g.embed(w["model.embed_tokens"].matrix(config.vocab_size), hidden)
    for layer in w["model.layers"].layers(config.num_layers):
        attention, mlp = layer["self_attn"], layer["mlp"]
        q = g.norm(g.linear(x, attention["q_proj"].matrix(queries)), attention["q_norm"].rms_norm(epsilon))
        k = g.norm(g.linear(x, attention["k_proj"].matrix(keys)), attention["k_norm"].rms_norm(epsilon))
        v = g.linear(x, attention["v_proj"].matrix(keys))
        mixed = g.attention(g.join(q, k, v), config.num_heads, config.rope)
        out = g.linear(mixed, attention["o_proj"].matrix(hidden))
        x = g.add(x, g.norm(out, layer["post_attention_layernorm"].rms_norm(epsilon)))

        inner = g.linear(x, mlp.swiglu("gate_proj", "up_proj", config.intermediate_size))
        out = g.linear(inner, mlp["down_proj"].matrix(hidden))
        x = g.add(x, g.norm(out, layer["post_feedforward_layernorm"].rms_norm(epsilon)))
        g.tap(x)
    g.logits(x, w["lm_head"].matrix(config.vocab_size), norm=w["model.norm"].rms_norm(epsilon))


FAMILY = Family(
    name="OLMo2",
    model_type="olmo2",
    architecture="Olmo2ForCausalLM",
    build=build,
    defaults={"rms_norm_eps": 1e-5},
    gguf=GgufNaming(
        "olmo2",
        modules={
            "blk.N.post_attention_norm": "model.layers.N.post_attention_layernorm",
            "blk.N.post_ffw_norm": "model.layers.N.post_feedforward_layernorm",
        },
    ),
)
