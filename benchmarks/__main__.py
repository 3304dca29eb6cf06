"""Runs predictor and its peers in turn, and prints each figure beside its target."""

import argparse
import itertools
import os
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from benchmarks import decoding, footprint, kernels
from benchmarks.arena import Arena
from benchmarks.engines.gguf_files import SHARED_FILE_FORMATS
from benchmarks.report import Report
from benchmarks.worker import NotRunError
from predictor.cli.console import console_session
from predictor.errors import PredictorError

MEASUREMENTS: dict[str, Callable[[Arena], None]] = {
    "spec_bench": partial(decoding.measure_workload, workload="spec_bench"),
    "edits": partial(decoding.measure_workload, workload="edits"),
    "no_repeats": partial(decoding.measure_workload, workload="no_repeats"),
    "reference": decoding.measure_reference,
    "short_context": kernels.measure_short_context,
    "long_context": kernels.measure_long_context,
    "prefill": kernels.measure_prefill,
    "rows": kernels.measure_rows,
    "batch": kernels.measure_batch,
    "kl": kernels.measure_divergence,
    "start_up": footprint.measure_start_up,
    "memory": footprint.measure_memory,
}
PEERS = ["llama_cpp", "ik_llama_cpp", "openvino", "vllm", "transformers", "ctranslate2"]
FORMATS = ["bf16", "int8", "int4"]


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add, names = parser.add_argument, list(MEASUREMENTS)
    add("--measure", nargs="+", choices=names, default=names, help="what to measure")
    add(
        "--models",
        nargs="+",
        default=["360M"],
        help="135M, 360M, 1.7B, granite, a shape, a folder or a hub name",
    )
    formats = [*FORMATS, *SHARED_FILE_FORMATS]
    add("--formats", nargs="+", choices=formats, default=FORMATS, help="a Q kind is one GGUF file for all")
    add("--peers", nargs="*", choices=PEERS, default=PEERS, help="none, if the flag stands alone")
    add("--methods", nargs="*", default=["auto"], help="ours, each as METHOD,option=value,...")
    add("--lookup", nargs="*", type=count, default=[2, 4, 10], help="the peers' prompt-lookup lengths")
    add("--flash_attention", nargs="+", choices=["on", "off"], default=["on", "off"], help="llama.cpp's")
    add("--prompts", type=count, help="use only so many of a workload's prompts, spread over its tasks")
    add("--max_tokens", type=count, help="the longest answer, in place of each measurement's own")
    add("--temperature", type=float, default=0.0, help="for spec_bench, edits and reference")
    add("--top_p", type=float, default=1.0, help="goes with --temperature")
    add("--batch_size", type=count, default=1, help="for spec_bench, edits and no_repeats")
    add("--repeats", type=count, default=3, help="for prefill, batch, start_up and the two contexts")
    add("--threads", type=count, default=2, help="for every engine")
    add("--prefill_tokens", type=count, default=512, help="for prefill and memory")
    add("--context_tokens", type=count, default=4000, help="for long_context")
    add("--kl_tokens", type=count, default=2048, help="for kl")
    add("--spec_bench_file", help="src/task lines, or Spec-Bench's question.jsonl")
    add("--edits_file", help="src lines, in place of the built-in edits")
    add("--text_file", help="real text, in place of Python's language reference")
    add("--peer_python", default=sys.executable, help="the interpreter that has the peers")
    add("--cache_folder", type=Path, default=Path("build/benchmarks"), help="for converted models and logits")
    add("--gguf_folder", type=Path, help="for files such as 360M-Q8_0.gguf, in place of the cache folder")
    add("--output_file", type=Path, default=Path("reports/benchmarks.json"), help="an old one is kept")
    return parser


def _run(words: Sequence[str]) -> None:
    options = _parser().parse_args(words)
    options.peer_python = os.path.abspath(shutil.which(options.peer_python) or options.peer_python)
    inputs = filter(None, (options.spec_bench_file, options.edits_file, options.text_file))
    if options.output_file.is_dir() or options.output_file.resolve() in [Path(p).resolve() for p in inputs]:
        raise PredictorError(f"{options.output_file} is a folder or an input; change --output_file")
    for folder in (options.cache_folder, options.output_file.parent):
        folder.mkdir(parents=True, exist_ok=True)
    report = Report(options.output_file, list(words))
    for model, format in itertools.product(options.models, options.formats):
        with Arena(options, model, format, report) as arena:
            for name in options.measure:
                started = time.perf_counter()
                report.begin(name, arena.model, format)
                try:
                    MEASUREMENTS[name](arena)
                except NotRunError as error:
                    report.not_run(name, error)
                report.end(time.perf_counter() - started)


def main(words: Sequence[str]) -> int:
    with console_session():  # SIGTERM must unwind too, or the stopped workers would stay behind
        try:
            _run(words)
        except (PredictorError, OSError) as error:
            print(f"benchmarks: error: {error}", file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            print("benchmarks: stopped; the output file holds what was finished", file=sys.stderr)
            return 130
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
