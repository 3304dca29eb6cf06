"""Runs a part of the proof."""

import json
import os
import subprocess
import sys
import threading

from benchmarks.cuda.libraries import ROOT

PART_SECONDS, SLOW_PART_SECONDS = 100, 900  # a hung kernel ends its part; emulation and sanitizers are slow


def run_part(part, setup, add, wrapper=(), environment=None, seconds=SLOW_PART_SECONDS):
    """In a process of its own, as a failed kernel spoils all later CUDA calls of its process.

    Returns whether it hung.
    """
    command = [*wrapper, sys.executable, "-m", "benchmarks.cuda.worker", part, json.dumps(setup)]
    labels = {"part": part, "path": " under ".join([setup["path"], *wrapper[-1:]])}
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "OPENBLAS_NUM_THREADS": "1"} | (environment or {})
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
    with subprocess.Popen(command, cwd=ROOT, env=environment, **streams) as process:
        (timer := threading.Timer(seconds, process.kill)).start()
        other_lines = []
        try:
            for line in process.stdout:
                add(labels | json.loads(line)) if line.startswith('{"name"') else other_lines.append(line)
            status, is_late = process.wait(), timer.finished.is_set()
        finally:
            timer.cancel()
            process.kill()
    if status:
        cause = f"took over {seconds} s" if is_late else f"ended with status {status}"
        add(labels | {"name": "the process", "error": f"{cause}: {''.join(other_lines)[-8000:]}"})
    return is_late
