"""DFlash (Chen et al., 2026): Qwen3 layers fill in a block of masks, beside keys made of the target's states.

DSpark (DeepSeek, 2026) adds a low-rank bias from the token before each guess, and a confidence.
"""

from collections.abc import Sequence
from itertools import groupby

from predictor.graph.config import Config
from predictor.graph.graph import Graph
from predictor.graph.weights import NormWeight, Weights
from predictor.models import llama
from predictor.models.heads.base import ROWS, SCORED_ROWS, TOKENS, Block, Network, Parts, Sight
from predictor.ops.program import Value

LARGEST_BLOCK = 64
MARKOV_TABLES = ("markov_head.markov_w1", "markov_head.markov_w2")
_NEUTRAL_VALUES = {
    "input_embedding_scale": (1,),
    "output_multiplier": (1,),
    "projector_type": ("dspark",),
    "attention_mode": ("gqa", "mha"),
    "selector_rank": (),
}


def build(g: Graph, parts: Parts, w: Weights) -> Network:
    config, hidden = parts.config, parts.config.hidden_size
    for key, neutral in _NEUTRAL_VALUES.items():
        config.expect(key, *neutral)
    layers, bias = [*w["layers"].layers(config.num_layers)], config.switch("attention_bias")
    queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim

    def norm(module: Weights) -> NormWeight:
        return module.rms_norm(config.norm_eps)

    def attend(own: Weights, x: Value, is_asking: bool) -> Value:
        """A row that only fills the cache has no use for queries, so its keys and values stand in."""
        kv = g.linear(x, own.stacked(k_proj=keys, v_proj=keys), bias=bias)
        q = g.linear(x, own["q_proj"].matrix(queries), bias=bias) if is_asking else kv
        norms = {"query_norm": norm(own["q_norm"]), "key_norm": norm(own["k_norm"])}
        return g.attention(g.join(q, kv), q.width // config.head_dim, config.rope, **norms)  # type: ignore[arg-type]

    features = g.take(g.input(parts.features * parts.feature_size), ROWS)
    context = g.norm(g.linear(features, w["fc"].matrix(hidden)), norm(w["hidden_norm"]))
    programs: dict[str, Sequence[Value]] = {
        "context": [attend(layer["self_attn"], context, is_asking=False) for layer in layers]
    }
    sights: list[Sight] = []
    for sight, run in groupby(layers, lambda layer: _sight(config, layer.layer)):  # a call has one plan
        x = g.input(hidden) if sights else g.embed(parts.embedding, hidden, TOKENS)
        for layer in run:
            own = layer["self_attn"]
            heads = attend(own, g.norm(x, norm(layer["input_layernorm"])), is_asking=True)
            x = g.linear(heads, own["o_proj"].matrix(hidden), bias=bias, add=x)
            x = llama.feed_forward(g, config, layer, x)
        programs[f"layers.{len(sights)}"] = [x]
        sights.append(sight)
    states = g.norm(g.take(g.input(hidden), SCORED_ROWS), norm(w["norm"]))
    programs["output"] = g.linear(states, parts.output), states
    programs["guess"] = _guess(g, parts, w)
    first_row = 0 if config.switch("sample_from_anchor") else 1
    size = config.size("block_size", least=1 + first_row, most=LARGEST_BLOCK)
    mask = config.size("mask_token_id", least=0, most=parts.inputs - 1)
    return Network(programs, Block(size, mask, first_row, sights, _rank(config) > 0))


def _guess(g: Graph, parts: Parts, w: Weights) -> list[Value]:
    """Its inputs are the block's logits, any tokens before the guesses, and any states for a confidence."""
    config, (by_token, to_logits) = parts.config, MARKOV_TABLES
    logits, previous = g.take(g.input(parts.outputs), ROWS), []
    if rank := _rank(config):
        config.expect("markov_head_type", "vanilla")
        table = w[by_token].matrix(min(parts.inputs, config.vocab_size))
        previous = [g.lookup(table, rank, g.take(g.input(1), TOKENS))]
        logits = g.linear(previous[0], w[to_logits].matrix(parts.outputs), add=logits)
    if not config.switch("enable_confidence_head"):
        return [logits]
    x = g.take(g.input(config.hidden_size), ROWS)
    x = g.join(x, *previous) if config.switch("confidence_head_with_markov") else x
    return [logits, g.sigmoid(g.linear(x, w["confidence_head.proj"].matrix(1, keeps_type=True), bias=True))]


def _rank(config: Config) -> int:
    return config.size("markov_rank", 0, least=0)


def _sight(config: Config, layer: int) -> Sight:
    window = config.window(layer, by_default=False)
    is_causal = bool(window) and not config.switch("sliding_window_non_causal")
    from_anchor = bool(window and config.get("speculators_model_type"))
    return Sight(config.switch("is_causal", is_causal), window, from_anchor)
