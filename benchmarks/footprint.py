"""What a new process costs: the wait for its first token, and its peak memory."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks import targets
from benchmarks.arena import OURS, Arena
from benchmarks.engines.ours import STORAGE
from benchmarks.worker import NotRunError


def _seconds_to_first_byte(command: list[str]) -> float:
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    with tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=log, stdin=subprocess.DEVNULL, env=environment
        ) as process:
            assert process.stdout is not None
            process.stdout.read(1)
            seconds = time.perf_counter() - started
            process.stdout.read()
        if process.returncode:
            log.seek(0)
            raise NotRunError(log.read().decode(errors="replace").strip().rpartition("\n")[2])
    return seconds


def measure_start_up(arena: Arena) -> None:
    flags = {
        "model_name_or_path": arena.shared_file(arena.format) or arena.checkpoint.name,
        "num_threads": arena.options.threads,
        "prompt": "What is the capital of France?",
        "temperature": 0,
        "max_length": 4,
        **STORAGE[arena.format],
    }
    command = [sys.executable, "-m", "predictor", *(f"--{name}={value}" for name, value in flags.items())]
    timer = "import time; started = time.perf_counter(); import paddle; print(time.perf_counter() - started)"
    _seconds_to_first_byte(command)  # leaves the bytecode that an installation has
    times, imports = [], []
    for _ in range(arena.options.repeats):
        times.append(_seconds_to_first_byte(command))
        imports.append(
            float(subprocess.check_output([sys.executable, "-c", timer], stderr=subprocess.DEVNULL))
        )
    note = "median of " + ", ".join(f"{seconds:.2f}" for seconds in times)
    arena.report.figure("command to first token, s", statistics.median(times), note=note)
    ours = statistics.median(times) - statistics.median(imports)
    target = targets.FIRST_TOKEN_SECONDS if arena.model == "360M" else None
    arena.report.figure("the same less the import of Paddle, s", ours, target=target)


def measure_memory(arena: Arena) -> None:
    prompts = [arena.bare_prompt(arena.options.prefill_tokens)]
    for method in ["none", *arena.options.methods]:
        try:
            with contextlib.closing(arena.new_worker(OURS, arena.format)) as worker:
                worker.call(
                    "start", side="", options={"chat_template": "none"} | arena.method_options(method)
                )
                max_tokens = arena.options.max_tokens or 32
                worker.call(
                    "generate_together", sides=[""], prompts=prompts, max_tokens=max_tokens, ignore_eos=True
                )
                used = worker.call("memory", side="")
        except NotRunError as error:
            arena.report.not_run(method, error)
            continue
        peak, cache, weights = used["peak"] / 1e6, used["cache"] / 1e6, worker.about["weight_bytes"] / 1e6
        note = f"VmHWM {peak:.0f}, weights {weights:.0f}, cache {cache:.0f}"
        name = f"method {method}, MB beyond weights and cache"
        arena.report.figure(name, peak - weights - cache, ".0f", targets.OVERHEAD_MB, note)
