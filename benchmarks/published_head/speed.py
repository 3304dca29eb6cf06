"""Measures random heads of the published shapes against their targets.

    python -m benchmarks.shaped_files FOLDER --models Qwen3-1.7B
    python -m benchmarks.shaped_files FOLDER --models Qwen3.5-0.8B --mtp
    python -m benchmarks.published_head.speed --model FOLDER/Qwen3-1.7B-Q4_K_M.gguf \\
        --mtp_model FOLDER/Qwen3.5-0.8B-MTP-Q4_K_M.gguf

The speed-ups are projections: the engine pays every cost, but acceptance is scripted at published rates.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.published_head.costs import Sizes, measure_head, measure_useless
from benchmarks.published_head.random_heads import HEADS, random_head
from benchmarks.targets import Target
from benchmarks.workloads import prose
from predictor import PredictorArgument
from predictor.evaluation.internals import SharedModels, engine_of

OVER_READING, SPEED_UP, USELESS_COST = Target(1.3, at_most=True), Target(1.8), Target(0.03, at_most=True)
PROMPT_TOKENS = 128


def show(name, value, form, target, note):
    verdict = f"{'met' if target.is_met(value) else 'MISSED'} ({target.bound:{form}})"
    print(f"  {name:44}{value:7{form}}  {verdict:15}{note}", flush=True)


def report(load, name, head, sizes):
    prompt = prose(None)[:2000]
    figures = measure_head(load, name, head, prompt, sizes)
    print(f"{name}: plain steps take {figures['plain ms']:.1f} ms; memory gives {figures['GB/s']:.1f} GB/s")
    for part, own in figures["costs"].items():
        note = f"{own['ms']:.2f} ms for {own['MB']:.0f} MB"
        show(f"{part} over reading its weights", own["over reading"], ".2f", OVER_READING, note)
    for task, own in figures["projections"].items():
        note = f"chains of {own['chain']}, {own['tokens']:.2f} tokens a step"
        show(f"projected speed-up at the rate of {task}", own["speed-up"], ".2f", SPEED_UP, note)
    for answer, own in measure_useless(load, head, prompt, sizes).items():
        note = f"{own['accepted']} tokens accepted; prefill {own['prefill']:+.1%}"
        show(f"cost of never helping, in the {answer}", own["decoding"], ".1%", USELESS_COST, note)


def main(words=None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", help="the target of the heads that are written")
    parser.add_argument("--mtp_model", nargs="+", default=[], help="targets with an MTP layer")
    parser.add_argument("--heads", nargs="+", choices=HEADS, default=HEADS)
    parser.add_argument("--draft_model_quant_type", default="weight_only_int4")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=Sizes().rounds)
    parser.add_argument("--answer_tokens", type=int, default=Sizes().answer_tokens)
    given = parser.parse_args(words)
    if not (given.model or given.mtp_model):
        parser.error("give --model, --mtp_model or both")
    sizes = Sizes(rounds=given.rounds, answer_tokens=given.answer_tokens)
    shared = {
        "chat_template": "none",
        "src_length": PROMPT_TOKENS,
        "ignore_eos": True,
        "total_max_length": 512,
    }

    def loader(model):
        models, own = SharedModels(), {"model_name_or_path": model, "num_threads": given.threads}
        return lambda **options: models.fresh(PredictorArgument(**shared, **own, **options))

    if given.model:
        load = loader(given.model)
        target = engine_of(load(speculate_method="none")).runner.model.config
        for name in given.heads:
            with tempfile.TemporaryDirectory() as folder:
                head = random_head(Path(folder), name, target, given.draft_model_quant_type)
                report(load, name, head, sizes)
    for model in given.mtp_model:
        print(model)
        report(loader(model), "MTP", {"speculate_method": "mtp"}, sizes)


if __name__ == "__main__":
    main()
