"""One short job with an adapter, through our command and llama.cpp's in turn: its times and peak memory.

The files are those of `python -m benchmarks.shaped_files FOLDER --models Bonsai-27B --lora_rank 16`.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

from predictor.evaluation.sides import in_turn

PROMPT = "User: Name three rivers, and say which of them is the longest.\nAssistant:"
TOKENS = 16
OUR_TIMES = r"load ([\d.]+) ms, prompt ([\d.]+) ms.*generation ([\d.]+) ms"
THEIR_TIMES = r"(?s)load time = +([\d.]+) ms.*prompt eval time = +([\d.]+) ms.* eval time = +([\d.]+) ms"


def _run(command: list[str], pattern: str) -> list[float]:
    """Seconds to load, for the prompt, for the rest and in all; and the peak resident GiB."""
    started = time.perf_counter()
    process = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    )
    log = process.stderr.read().decode(errors="replace")
    _, status, usage = os.wait4(process.pid, 0)
    if status or not (found := re.search(pattern, log)):
        raise SystemExit(f"{command[0]} failed: {log.strip().splitlines()[-1]}")
    return [
        *(float(ms) / 1000 for ms in found.groups()),
        time.perf_counter() - started,
        usage.ru_maxrss / 2**20,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("adapter")
    parser.add_argument("--llama_completion", default="llama-completion", help="one compiled for this CPU")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    ours = [sys.executable, "-m", "predictor", "--model_name_or_path", str(options.model), "--prompt", PROMPT]
    ours += ["--lora_path", options.adapter, "--max_length", str(TOKENS), "--min_length", str(TOKENS)]
    ours += ["--seed", "1234", "--temperature", "0", "--total_max_length", "256", "--num_threads", "2"]
    ours += ["--chat_template", "none"]
    theirs = [options.llama_completion, "-m", str(options.model), "--lora", options.adapter, "-p", PROMPT]
    theirs += f"-n {TOKENS} --seed 1234 --temp 0 --ctx-size 256 --threads 2 --ignore-eos -no-cnv".split()
    sides = {
        "ours": (ours, OUR_TIMES),
        "ours, plain": ([*ours, "--speculate_method", "none"], OUR_TIMES),
        "llama.cpp": (theirs, THEIR_TIMES),
    }
    runs: dict[str, list[list[float]]] = {name: [] for name in sides}
    for index in range(options.repeats):
        for name in [[*sides][turn] for turn in in_turn(len(sides), index)]:
            runs[name].append(_run(*sides[name]))
    print("| Medians | Load, s | Prompt, s | Tokens a second | In all, s | Peak beyond the file, GiB |")
    print("|---|---|---|---|---|---|")
    for name, own in runs.items():
        load, prompt, rest, whole, peak = map(statistics.median, zip(*own, strict=True))
        beyond = peak - options.model.stat().st_size / 2**30
        print(
            f"| {name} | {load:.2f} | {prompt:.2f} | {(TOKENS - 1) / rest:.2f} | {whole:.1f} | {beyond:.2f} |"
        )


if __name__ == "__main__":
    main()
