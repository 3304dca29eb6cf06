"""Records what llama.cpp's own samplers make of seeded rows. Needs llama-cpp-python.

python -m tests.samplers.record TINY.gguf, for a file of `tests.gguf_model.write_gguf` whose tokens are bytes.
"""

import ctypes
import json
import sys
from pathlib import Path

import numpy as np

RECORDED = Path(__file__).with_name("recorded.json")
VOCABULARY = 260
BASE = {"temperature": 0.8, "top_k": 0, "top_p": 1, "min_p": 0, "temperature_last": True, "min_length": 0}
USUAL = {"top_k": 40, "top_p": 0.95, "min_p": 0.05}
DRY = {"dry_multiplier": 0.8}
CASES = [
    {"typical_p": 0.6},
    {"typical_p": 0.97},
    {"typical_p": 0.3, "min_keep": 9} | USUAL,
    {"typical_p": 0.9, "top_k": 150},
    {"top_n_sigma": 1.5},
    {"top_n_sigma": 2, "top_k": 7, "top_p": 0.8},
    {"xtc_probability": 1, "xtc_threshold": 0.05} | USUAL,
    {"xtc_probability": 1, "xtc_threshold": 0.05, "min_keep": 4, "top_k": 5},
    {"min_keep": 6, "top_p": 0.2, "min_p": 0.5},
    {"dynatemp_range": 0.5, "dynatemp_exponent": 2} | USUAL,
    {"dynatemp_range": 2},
    DRY,
    DRY | {"dry_allowed_length": 1, "dry_base": 1.2, "dry_penalty_last_n": 20},
    DRY | {"dry_sequence_breakers": ["c"], "repetition_penalty": 1.4, "penalty_window": 64},
    DRY | {"typical_p": 0.9, "xtc_probability": 1, "dynatemp_range": 0.3} | USUAL,
    *(
        {"mirostat": version, "mirostat_tau": tau, "mirostat_eta": 0.5}
        for version in (1, 2)
        for tau in (1.5, 7)
    ),
]
ROWS = 5


def inputs(case):
    """A prompt that repeats itself, and the logits of each row after it."""
    rng = np.random.default_rng(case)
    words = rng.choice(["abab", "abc", "bca", "aaaa", "b:"], 30)
    logits = rng.standard_normal((ROWS, VOCABULARY)) * np.array([[2], [1], [3], [2], [4]])
    logits[:, [*b"abc"]] += 6
    return list("".join(words).encode()), logits.astype(np.float32)


def chain_of(llama, vocabulary, own):
    if own.get("mirostat"):
        rates = own["mirostat_tau"], own["mirostat_eta"]
        first = llama.llama_sampler_init_mirostat(VOCABULARY, 1, *rates, 100)
        second = llama.llama_sampler_init_mirostat_v2(1, *rates)
        return [llama.llama_sampler_init_temp(own["temperature"]), first if own["mirostat"] == 1 else second]
    get, least = own.get, own.get("min_keep", 0)
    breakers = [text.encode() for text in get("dry_sequence_breakers", ["\n", ":", '"', "*"])]
    dry = (
        get("dry_multiplier", 0),
        get("dry_base", 1.75),
        get("dry_allowed_length", 2),
        get("dry_penalty_last_n", 64),
    )
    return [
        llama.llama_sampler_init_penalties(VOCABULARY, 64, get("repetition_penalty", 1), 0, 0),
        llama.llama_sampler_init_dry(
            vocabulary, *dry, (ctypes.c_char_p * len(breakers))(*breakers), len(breakers)
        ),
        llama.llama_sampler_init_top_n_sigma(get("top_n_sigma", -1)),
        llama.llama_sampler_init_top_k(own["top_k"]),
        llama.llama_sampler_init_typical(get("typical_p", 1), least),
        llama.llama_sampler_init_top_p(own["top_p"], least),
        llama.llama_sampler_init_min_p(own["min_p"], least),
        llama.llama_sampler_init_xtc(get("xtc_probability", 0), get("xtc_threshold", 0.1), least, 1),
        llama.llama_sampler_init_temp_ext(
            own["temperature"], get("dynatemp_range", 0), get("dynatemp_exponent", 1)
        ),
        llama.llama_sampler_init_dist(1),
    ]


def main(path):
    import llama_cpp as llama

    settings = llama.llama_model_default_params()
    settings.vocab_only = True
    vocabulary = llama.llama_model_get_vocab(llama.llama_model_load_from_file(path.encode(), settings))
    recorded = []
    for case, own in enumerate(CASES):
        (prompt, logits), chain, rows = inputs(case), chain_of(llama, vocabulary, BASE | own), []
        for row in logits:
            for sampler in chain:
                for token in [rows[-1]["drawn"]] if rows else prompt:
                    llama.llama_sampler_accept(sampler, token)
            data = (llama.llama_token_data * VOCABULARY)(
                *((token, logit, 0) for token, logit in enumerate(row))
            )
            left = llama.llama_token_data_array(data, VOCABULARY, -1, False)
            for sampler in chain:
                llama.llama_sampler_apply(sampler, ctypes.byref(left))
            kept = sorted(((one.p, one.id) for one in left.data[: left.size] if one.p > 0), reverse=True)
            top = {token: float(f"{chance:.5g}") for chance, token in kept[:8]}
            ids = sum(token for _, token in kept)
            rows.append(
                {"drawn": left.data[left.selected].id, "count": len(kept), "sum of ids": ids, "top": top}
            )
        recorded.append(rows)
    RECORDED.write_text("[\n" + ",\n".join(map(json.dumps, recorded)) + "\n]\n")


if __name__ == "__main__":
    main(sys.argv[1])
