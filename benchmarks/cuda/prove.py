"""Checks the CUDA kernels on a real GPU and measures them. Needs only nvcc, and Python with numpy."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from checks import ROOT, run_checks
from probe import Probe
from speed import report_speed

KERNELS = ROOT / "custom_ops/cuda"
SANITIZER_TOOLS = ("memcheck", "racecheck", "synccheck")


def build(library, architecture):
    flags = (KERNELS / "nvcc_flags.txt").read_text(encoding="utf-8").split()
    sources = [*sorted(KERNELS.glob("*.cu")), Path(__file__).with_name("probe.cu")]
    command = ["nvcc", *flags, f"-arch={architecture}", "-lineinfo", f"-I{KERNELS.parent}", "-shared"]
    if subprocess.run([*command, *sources, "-o", library], check=False).returncode:
        sys.exit("error: nvcc failed; see its messages above")
    return library


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", default="native", help="nvcc's -arch (default: the card present)")
    parser.add_argument("--library", help="a build of probe.cu to use, instead of compiling one")
    parser.add_argument("--no-speed", action="store_true", help="only run the checks")
    parser.add_argument("--sanitize", action="store_true", help="repeat the checks under compute-sanitizer")
    options = parser.parse_args()
    for program in ["nvcc"] * (not options.library) + ["compute-sanitizer"] * options.sanitize:
        if not shutil.which(program):
            sys.exit(f"error: {program} was not found; add the CUDA toolkit's bin folder to PATH")
    with tempfile.TemporaryDirectory() as folder:
        library = Path(options.library or build(Path(folder, "probe.so"), options.arch)).resolve()
        probe = Probe(library)
        try:
            probe.call("wait")
        except RuntimeError as error:
            sys.exit(f"error: no GPU can be used ({error}); check nvidia-smi")
        run_checks(probe)
        for tool in SANITIZER_TOOLS * options.sanitize:
            sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
            again = [sys.executable, __file__, "--library", library, "--no-speed"]
            if subprocess.run([*sanitizer, *again], check=False).returncode:
                sys.exit(f"error: compute-sanitizer's {tool} failed; see its messages above")
        if not options.no_speed:
            report_speed(probe)


if __name__ == "__main__":
    main()
