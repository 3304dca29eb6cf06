"""What a new process costs: the wait for its first token, and its peak memory."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks import targets
from benchmarks.arena import LLAMA_CPP, OURS, Arena
from benchmarks.engines.gguf_files import KINDS, gguf_path
from benchmarks.engines.ours import STORAGE
from benchmarks.worker import NotRunError

PROMPT = "What is the capital of France?"
LLAMA_CPP_COMMAND = """
import llama_cpp, sys
path, threads, prompt = sys.argv[1], int(sys.argv[2]), sys.argv[3]
model = llama_cpp.Llama(path, n_threads=threads, n_threads_batch=threads, verbose=False)
for piece in model.create_chat_completion([{"role": "user", "content": prompt}], max_tokens=4, stream=True):
    print(piece["choices"][0]["delta"].get("content", ""), end="", flush=True)
"""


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
        "prompt": PROMPT,
        "temperature": 0,
        "max_length": 4,
        **STORAGE[arena.format],
    }
    command = [sys.executable, "-m", "predictor", *(f"--{name}={value}" for name, value in flags.items())]
    timer = "import time; started = time.perf_counter(); import paddle; print(time.perf_counter() - started)"
    _seconds_to_first_byte(command)  # leaves the bytecode that an installation has
    times, imports, theirs = [], [], []
    file = gguf_path(arena.gguf_folder, arena.model, KINDS[arena.format])
    peer = [arena.options.peer_python, "-c", LLAMA_CPP_COMMAND, str(file), str(arena.options.threads), PROMPT]
    for _ in range(arena.options.repeats):
        if LLAMA_CPP in arena.options.peers and file.exists():
            theirs.append(_seconds_to_first_byte(peer))
        times.append(_seconds_to_first_byte(command))
        imports.append(
            float(subprocess.check_output([sys.executable, "-c", timer], stderr=subprocess.DEVNULL))
        )
    note = "median of " + ", ".join(f"{seconds:.2f}" for seconds in times)
    arena.report.figure("command to first token, s", statistics.median(times), note=note)
    ours = statistics.median(times) - statistics.median(imports)
    target = targets.FIRST_TOKEN_SECONDS if arena.model == "360M" else None
    arena.report.figure("the same less the import of Paddle, s", ours, target=target)
    if theirs:
        note = f"{statistics.median(theirs):.2f} s"
        target = targets.FIRST_TOKEN_OVER_LLAMA_CPP if arena.model == "1.7B" else None
        arena.report.figure("that over llama_cpp", ours / statistics.median(theirs), target=target, note=note)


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
        if file := arena.shared_file(arena.format):
            beyond = (used["peak"] - used["cache"] - targets.MEMORY_OVER_FILE * os.path.getsize(file)) / 2**20
            name = f"method {method}, MiB beyond {targets.MEMORY_OVER_FILE} times the file, and the cache"
            arena.report.figure(name, beyond, ".0f", targets.MIB_BEYOND_FILE)
