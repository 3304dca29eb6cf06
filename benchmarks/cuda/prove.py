"""Checks the CUDA ops under the real engine, and measures them.

Needs nvcc, a C++ compiler, numpy, ml_dtypes, torch and transformers; not Paddle, a network or model files.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from benchmarks.cuda.libraries import ROOT, Libraries, sanitizer_environment
from benchmarks.cuda.parts import PART_SECONDS, SLOW_PART_SECONDS, run_part
from custom_ops.compiling import BuildError, find_nvcc

CHECKS = ("start", "kernels", "families", "bits", "generation")  # on each path that the card has
MEASUREMENTS = ("speed", "heads", "sampling", "peers")  # on its own path
SANITIZER_TOOLS = ("memcheck", "racecheck", "synccheck")


class Report:
    """Prints each result as it comes, and keeps the file whole and up to date."""

    def __init__(self, path, card):
        self._path, self._started, self._lock = path, time.perf_counter(), threading.Lock()
        self.record = {"card": card, "finished": False, "seconds": 0, "failed": 0, "results": []}
        self.save()

    def add(self, result):
        figures = result.get("error") or json.dumps(result.get("figures") or "").strip('"')
        with self._lock:
            self.record["results"].append(result)
            self.record["failed"] += "error" in result
            verdict = "FAILED" if "error" in result else "ok"
            print(f"{verdict:6} {result['part']} ({result['path']}): {result['name']}  {figures}", flush=True)
            self.save()

    def save(self):
        self.record["seconds"] = round(time.perf_counter() - self._started, 1)
        draft = self._path.with_name(self._path.name + ".part")
        draft.write_text(json.dumps(self.record, indent=1), encoding="utf-8")
        draft.replace(self._path)


def find_card(is_sanitized):
    """Its name, and the architecture for each path that it can run, its own first."""
    for program in [find_nvcc(), *["compute-sanitizer"] * is_sanitized]:
        if not shutil.which(program):
            sys.exit(f"error: {program} was not found; add the CUDA toolkit's bin folder to PATH")
    import torch

    if not torch.cuda.is_available():
        sys.exit("error: torch sees no GPU; check nvidia-smi and that torch has CUDA, or give --emulate")
    name, architecture = torch.cuda.get_device_name(), "{}{}".format(*torch.cuda.get_device_capability())
    if int(architecture) < 80:
        sys.exit(f"error: {name} is sm_{architecture}, and the kernels need sm_80; use a later card")
    return name, ({"hopper": "90a"} if architecture == "90" else {}) | {"portable": architecture}


def prove(options, folder):
    is_emulated, is_sanitized = options.emulate, options.sanitize
    card, paths = ("emulated", {"hopper": None, "portable": None}) if is_emulated else find_card(is_sanitized)
    report, libraries = Report(options.output_file.resolve(), card), Libraries(folder)
    os.chdir(ROOT)  # so that the compilers' commands, which name what is built, are always the same
    parts = options.part or (["kernels"] if is_sanitized else [*CHECKS, *MEASUREMENTS])
    wrappers = [["compute-sanitizer", "--error-exitcode=1", "--tool", tool] for tool in SANITIZER_TOOLS]
    environment = sanitizer_environment() if is_sanitized and is_emulated else None
    seconds = SLOW_PART_SECONDS if is_emulated or is_sanitized else PART_SECONDS
    runs = []
    for index, (path, architecture) in enumerate(paths.items()):
        own_parts = [part for part in parts if part in CHECKS or index == 0]
        setup = {"card": card, "path": path, "is_emulated": is_emulated, "is_reversed": index != is_sanitized}
        try:
            if own_parts:
                built = (
                    libraries.emulated(is_sanitized)
                    if is_emulated
                    else libraries.for_card(architecture, is_sanitized)
                )
                setup["library"] = str(built)
            if "start" in own_parts:
                setup["cpu_library"] = str(libraries.for_cpu())
            libraries.install_drafting()
        except BuildError as error:
            report.add({"part": "build", "path": path, "name": "the libraries", "error": str(error)})
            continue
        for wrapper in wrappers if is_sanitized and not is_emulated else [()]:
            runs += [(part, setup, report.add, wrapper, environment, seconds) for part in own_parts]
    hung = set()

    def run(part, setup, *others):
        if setup["path"] in hung:  # so would this one, and the other path's time would go too
            report.add(
                {"part": part, "path": setup["path"], "name": "the process", "error": "skipped after a hang"}
            )
        elif run_part(part, setup, *others):
            hung.add(setup["path"])

    # A GPU runs one part at a time, so that nothing disturbs a measurement.
    with ThreadPoolExecutor(os.cpu_count() if is_emulated else 1) as pool:
        list(pool.map(lambda own: run(*own), runs))
    report.record["finished"] = True
    report.save()
    return report.record


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--emulate", action="store_true", help="run on the CPU at tiny sizes, where times mean nothing")
    add("--output_file", type=Path, default=Path("gpu_proof.json"), help="default: %(default)s")
    add("--part", action="append", choices=CHECKS + MEASUREMENTS, help="run only this; may be repeated")
    add("--sanitize", action="store_true", help="run the kernels' checks under compute-sanitizer or ASan")
    add("--build_dir", help="keep the libraries here for the next run")
    options = parser.parse_args()
    try:
        with tempfile.TemporaryDirectory() as folder:
            record = prove(options, options.build_dir or folder)
    except (OSError, BuildError) as error:
        sys.exit(f"error: {error}; check output_file, build_dir and the compilers")
    except ImportError as error:
        sys.exit(f"error: {error}; install numpy, ml_dtypes, torch and transformers")
    except KeyboardInterrupt:
        sys.exit(f"interrupted; {options.output_file} has the results so far")
    failed, count = record["failed"], len(record["results"])
    print(f"{failed} of {count} failed in {record['seconds']} s; see {options.output_file}")
    return int(record["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
