"""python -m benchmarks.verifier_cost: the share of a decoding step that each verifier takes."""

import argparse
import time

from benchmarks import typos, workloads
from predictor import PredictorArgument
from predictor.evaluation.internals import SharedModels, engine_of
from predictor.options.built_in import built_in_names

OPTIONS = {"threshold": {"threshold_acc": 0.5}, "fly": {"win_len": 2}}  # at their defaults these do little
CONFIGS = ("benchmarks/verifiers/copies.yaml", "benchmarks/verifiers/model.yaml")


def share_of(predictor, prompts):
    """Of the steps that have a draft. It includes whatever the verifier asks of its rows."""
    engine, spent = engine_of(predictor), {"last": 0.0, "verifying": 0.0, "steps": 0.0}
    verify = engine.speculation.verify

    def timed(*arguments):
        started = time.perf_counter()
        verdict = verify(*arguments)
        spent["last"] = time.perf_counter() - started
        return verdict

    def add(job, step, timing):
        if step.draft:
            spent["verifying"] += spent["last"]
            spent["steps"] += timing.seconds

    engine.speculation.verify = timed
    engine.listeners.append(add)
    predictor.predict(prompts)
    return spent["verifying"] / spent["steps"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quant_type", default="weight_only_int8")
    parser.add_argument("--top_p", type=float, default=0.7)
    shared, models = vars(parser.parse_args()) | {"seed": 0, "max_length": 48}, SharedModels()
    prompts = [typos.PROMPTS[0], *workloads.open_ended(1)]
    for name in built_in_names("verifiers"):
        own = {"speculate_verify_strategy": name, "speculate_verify_options": OPTIONS.get(name, {})}
        shares = [
            share_of(models.fresh(PredictorArgument(config=config, **shared, **own)), prompts)
            for config in CONFIGS
        ]
        print(f"{name:12} copies {shares[0]:.2%}  draft model {shares[1]:.2%}", flush=True)


if __name__ == "__main__":
    main()
