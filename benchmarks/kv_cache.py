"""python -m benchmarks.kv_cache: the 8-bit KV cache beside the float16 one, at a long context."""

import argparse
import contextlib
import statistics
import time

import numpy as np

from benchmarks.workloads import prose
from predictor import PredictorArgument
from predictor.evaluation.internals import SharedModels, engine_of, tokenizer_of
from predictor.evaluation.passes import prefilled
from predictor.evaluation.sides import in_turn
from predictor.state.batch import Feed

JUDGED, ROWS = 256, (1, 4)


def logprobs_of(logits):
    shifted = logits.numpy().astype(np.float64)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--context", type=int, default=8000)
    options, models = parser.parse_args(), SharedModels()
    shared = {"model_name_or_path": options.model, "speculate_method": "none"}
    sides = [models.fresh(PredictorArgument(**shared, cachekv_int8_type=kind)) for kind in (None, "dynamic")]
    runners = [engine_of(side).runner for side in sides]
    tokens = tokenizer_of(sides[0]).encode(prose(None)[: 12 * options.context])[: options.context]
    start, seconds = len(tokens) - JUDGED, {}
    with contextlib.ExitStack() as stack:
        tables = [
            stack.enter_context(prefilled(own, tokens[:start], len(tokens) + max(ROWS))) for own in runners
        ]
        sizes = [len(table) * own.cache.block_bytes for own, table in zip(runners, tables, strict=True)]
        wide, narrow = (
            logprobs_of(own.logits([Feed(tokens[start:], start, table, scored=JUDGED)]))
            for own, table in zip(runners, tables, strict=True)
        )
        for turn in range(30):
            for rows in ROWS:
                for side in in_turn(2, turn):
                    started = time.perf_counter()
                    runners[side].logits([Feed(tokens[:rows], len(tokens), tables[side], scored=rows)])
                    seconds.setdefault((side, rows), []).append(time.perf_counter() - started)
    divergence = (np.exp(wide) * (wide - narrow)).sum(1).mean()
    print(f"KL divergence over the last {JUDGED} of {len(tokens)} tokens: {divergence:.1e}")
    for side, name in enumerate(("float16", "int8")):
        passes = ", ".join(
            f"{rows} rows {1e3 * statistics.median(seconds[side, rows]):.1f} ms" for rows in ROWS
        )
        print(f"{name}: {sizes[side] / 1e6:.0f} MB; {passes}")


if __name__ == "__main__":
    main()
