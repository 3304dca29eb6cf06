"""python -m benchmarks.sampler_cost: what each of llama.cpp's rarer samplers adds to a step."""

import argparse
import time
from collections import Counter
from statistics import median

from benchmarks.workloads import prose
from predictor import PredictorArgument, create_predictor
from predictor.evaluation.internals import engine_of

LLAMA_CPPS = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "temperature_last": True}
NO_FILTERS = {"temperature": 0.8, "top_p": 1}
SAMPLERS = [
    {"dry_multiplier": 0.8},
    {"dry_multiplier": 0.8, "dry_penalty_last_n": -1},
    {"xtc_probability": 0.5},
    {"typical_p": 0.9},
    {"top_n_sigma": 1},
    {"dynatemp_range": 0.5},
    {"min_keep": 5},
    {"mirostat": 1},
    {"mirostat": 2},
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quant_type", default="")
    options = parser.parse_args()
    shared = {
        "model_name_or_path": options.model,
        "quant_type": options.quant_type,
        "speculate_method": "none",
    }
    predictor = create_predictor(
        PredictorArgument(**shared, cache_prompt=True, max_length=40, ignore_eos=True)
    )
    runner, seconds, prompt = (
        engine_of(predictor).runner,
        Counter(),
        f"Go on with this text:\n{prose(None)[:3000]}",
    )
    run = runner.logits

    def timed(feeds):
        started = time.perf_counter()
        logits = run(feeds)
        seconds["last"] = time.perf_counter() - started
        return logits

    def note(job, *_):
        seconds["passes"] += seconds["last"] * (job.stats.steps > 1)

    runner.logits = timed
    engine_of(predictor).listeners.append(note)

    def host_share(settings, seed):
        """A step's time outside the model's pass, over that of the pass."""
        seconds.clear()
        return predictor.generate([prompt], seed=seed, **settings)[0].stats.decode_s / seconds["passes"] - 1

    for name, base in (("llama.cpp's filters", LLAMA_CPPS), ("no other filter", NO_FILTERS)):
        for own in SAMPLERS:
            added = median(host_share(base | own, seed) - host_share(base, seed) for seed in range(5))
            print(f"With {name}, {own} adds {added:.1%}")


if __name__ == "__main__":
    main()
