"""Runs one part of the proof, and prints a line of JSON for each of its checks.

A part is a module whose `checks(rig)` yields (name, work). The work raises, or returns any figures.
"""

import importlib
import json
import sys
import tempfile
import time
import traceback
from pathlib import Path

from benchmarks.cuda.stand_in import Controls, StandIn, cuda_ops
from predictor import PredictorArgument
from predictor.engine.pipeline import Pipeline
from predictor.evaluation.internals import engine_of
from predictor.predictor import predictor_on

CONSUMER_SHARED_BYTES = 99 << 10


class Rig:
    def __init__(self, setup, folder):
        self.setup, self.folder, self.is_emulated = setup, Path(folder), setup["is_emulated"]
        self._stand_in = StandIn(setup["library"])
        if self.is_emulated:
            controls = Controls.of(self._stand_in.library)
            controls.is_deferred, controls.is_reversed = True, setup["is_reversed"]
            if setup["path"] == "portable":
                controls.is_hopper, controls.shared_bytes = False, CONSUMER_SHARED_BYTES
        self.ops = cuda_ops(self._stand_in, setup["card"])

    def predictor(self, folder, model=None, **options):
        """`model` is loaded weights, or another predictor that has them."""
        model = engine_of(model).runner.model if hasattr(model, "generate") else model
        arguments = PredictorArgument(model_name_or_path=str(folder), ignore_eos=True, **options)
        return predictor_on(Pipeline(arguments, model, self.ops))

    def milliseconds(self, work, repeats=7):
        """The median, from an idle GPU to an idle GPU, after one run to warm up."""
        timings = []
        for _ in range(1 if self.is_emulated else repeats + 1):
            self._stand_in.wait()
            started = time.perf_counter()
            work()
            self._stand_in.wait()
            timings.append(time.perf_counter() - started)
        return round(1e3 * sorted(timings[-repeats:])[len(timings[-repeats:]) // 2], 3)


def main(part, setup):
    with tempfile.TemporaryDirectory() as folder:
        for name, work in importlib.import_module(f"benchmarks.cuda.{part}").checks(Rig(setup, folder)):
            if name not in setup.get("only", [name]):
                continue
            result, started = {"name": name}, time.perf_counter()
            try:
                result["figures"] = work()
            except Exception:
                result["error"] = traceback.format_exc(-3)
            print(
                "\n" + json.dumps(result | {"seconds": round(time.perf_counter() - started, 2)}), flush=True
            )


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
