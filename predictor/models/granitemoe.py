"""Granite MoE: Granite, with Mixtral's experts."""

from functools import partial
from typing import Any

from predictor.checkpoints.gguf.config import GgufSettings, expert_config
from predictor.checkpoints.gguf.naming import GgufNaming
from predictor.graph.family import Family
from predictor.models import granite, mixtral


def gguf_config(settings: GgufSettings) -> dict[str, Any]:
    settings.expect("expert_shared_feed_forward_length", 0)
    return granite.gguf_config(settings) | expert_config(settings, "num_local_experts")


FAMILY = Family(
    name="GraniteMoE",
    model_type="granitemoe",
    architecture="GraniteMoeForCausalLM",
    build=partial(granite.build, feed_forward=mixtral.feed_forward),
    renames={
        r"\.block_sparse_moe\.": ".mlp.",
        r"\.router(\.layer)?\.": ".gate.",
        r"\.input_linear\.": ".experts.gate_up_proj.",
        r"\.output_linear\.": ".experts.down_proj.",
    },
    gguf=GgufNaming("granitemoe", pairs_rows=True, read_config=gguf_config),
    tokenizer_class="GPT2Tokenizer",
    defaults={"num_local_experts": 8, "num_experts_per_tok": 2},
)
