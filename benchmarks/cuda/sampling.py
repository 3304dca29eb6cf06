"""Milliseconds for the sampling op, with its settings going up and its summary coming back."""

from functools import partial

import numpy as np

from benchmarks.cuda.models import LLAMA_8B
from predictor.ops.operands import Sampling, blank_masks
from predictor.ops.row_settings import RowSettings

GREEDY = RowSettings(0, 0, 1, 0, 1, 0, 0, 0, 0)
SAMPLED = GREEDY._replace(temperature=0.7)
# Each with its number of top tokens.
CASES = {
    "greedy": (GREEDY, 1),
    "greedy, 6 top tokens": (GREEDY, 6),
    "temperature": (SAMPLED, 1),
    "top_k 50": (SAMPLED._replace(top_k=50), 1),
    **{f"top_p {share}": (SAMPLED._replace(top_p=share), 1) for share in (0.5, 0.9, 0.99)},
    "top_p 0.9, penalties": (SAMPLED._replace(top_p=0.9, repetition_penalty=1.1, prompt_count=512), 1),
}


def measure(rig, rows, spread):
    ops, vocabulary = rig.ops, 600 if rig.is_emulated else LLAMA_8B["vocab_size"]
    logits = ops.tensor(
        np.float32(spread) * np.random.default_rng(0).standard_normal((rows, vocabulary), np.float32)
    )
    tokens, biases, figures = ops.tensor(np.arange(512, dtype=np.int32)), ops.tensor(np.zeros(1)), {}
    masks = ops.tensor(blank_masks(vocabulary))
    for name, (settings, top_count) in CASES.items():
        lines = ops.tensor(np.array([settings] * rows, np.float64))
        figures[name] = rig.milliseconds(
            partial(ops.sample, Sampling(logits, lines, tokens, biases, masks, top_count, 0)), 51
        )
    return {"milliseconds": figures}


def checks(rig):
    for name, spread in (("peaked", 6), ("usual", 3), ("flat", 1)):
        for rows in (1,) if rig.is_emulated else (1, 16):
            yield f"{rows} {name} rows", partial(measure, rig, rows, spread)
