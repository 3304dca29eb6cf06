"""python -m benchmarks.host_time: the host's work in a step with a tree of 32 nodes.

The answers are written twice. The second time each op gives its recorded result at once, as if a GPU had done
the work: on the CPU a pass would also push Python's code out of the caches.
"""

import statistics
import time

from benchmarks import workloads
from predictor import PredictorArgument
from predictor.evaluation.internals import SharedModels, engine_of, submit

NODES = 32
ARGUMENTS = PredictorArgument(
    model_name_or_path="HuggingFaceTB/SmolLM2-135M-Instruct",
    quant_type="weight_only_int4",
    speculate_draft_policy="fixed",
    speculate_max_draft_token_num=NODES,
    max_length=96,
    seed=0,
)


def step_seconds(predictor):
    engine, sizes, seconds = engine_of(predictor), [], []
    engine.listeners.append(lambda job, step, timing: sizes.append(len(step.draft)))
    for prompt in workloads.open_ended(3):
        job = submit(predictor, prompt, {})
        while not job.has_ended:
            started = time.perf_counter()
            engine.step()
            if sizes[-1:] == [NODES]:
                seconds.append(time.perf_counter() - started)
    return seconds


def main():
    models, results = SharedModels(), []
    first, second = models.fresh(ARGUMENTS), models.fresh(ARGUMENTS)
    ops = engine_of(first).runner.ops
    call = ops.call
    ops.call = lambda *operands: results.append(call(*operands)) or results[-1]
    step_seconds(first)
    recorded = iter(results)
    ops.call = lambda *operands: next(recorded)
    seconds = step_seconds(second)
    print(f"{1e3 * statistics.median(seconds):.3f} ms, the median of {len(seconds)} steps; the target is 0.3")


if __name__ == "__main__":
    main()
