"""What a config.json comes to, in a form that can be compared."""

from types import SimpleNamespace

import numpy as np

from predictor.model_loader.families import record
from predictor.ops.program import Attention

SHARED = "vocab_size hidden_size intermediate_size num_layers num_heads num_kv_heads head_dim norm_eps"


def summary_of(raw):
    family, config, graph = record(raw)
    return SimpleNamespace(
        **{
            name: getattr(config, name)
            for name in (*SHARED.split(), "context_length", "tied_embeddings", "rope")
        },
        family=family.name,
        instructions=graph.instructions,
        windows=tuple(own.window for own in graph.instructions if isinstance(own, Attention)),
    )


def rope_frequencies(summary):
    return np.array(summary.rope.frequencies, np.float32)
