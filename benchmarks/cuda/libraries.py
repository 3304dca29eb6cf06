"""Builds the ops without Paddle, for a card or for the emulation."""

import hashlib
import os
from pathlib import Path

from custom_ops import compiling
from custom_ops.compiling import SOURCE

ROOT = SOURCE.parent
BARE = Path(__file__).with_name("bare")
EMULATION = ROOT / "tests/cuda/emulation"
KERNELS = sorted(SOURCE.glob("cuda/*.cu"))
BINDINGS = [SOURCE / "bindings/cuda_ops.cu", BARE / "bridge.cc"]
TIGHT = "-DPREDICTOR_TIGHT_SCRATCH"
# A wide load must be aligned on a GPU, so that is checked too.
ADDRESS_SANITIZER = ["-fsanitize=address,alignment", "-fno-sanitize-recover=all"]


def emulation_commands(compile_flags=(), link_flags=()):
    flags = ["-O1", "-fno-strict-aliasing", "-Wno-unknown-pragmas", *compile_flags, f"-I{EMULATION}", "-xc++"]
    return compiling.cxx_commands(flags, link_flags)


def sanitizer_environment():
    """AddressSanitizer must be loaded before Python, with the library whose exceptions it intercepts."""
    paths = [
        compiling.run_program(["c++", f"-print-file-name={name}.so"]) for name in ("libasan", "libstdc++")
    ]
    return {"LD_PRELOAD": " ".join(path.strip() for path in paths), "ASAN_OPTIONS": "detect_leaks=0"}


class Libraries:
    """What is built stays in `folder`, under a digest of its command and all sources, and is used again."""

    def __init__(self, folder):
        self._folder = Path(folder).resolve()
        files = sorted(path for top in (SOURCE, BARE, EMULATION) for path in top.rglob("*"))
        self._sources = b"".join(path.read_bytes() for path in files if path.suffix in (".h", ".cc", ".cu"))

    def _place(self, *ingredients):
        return self._folder / hashlib.sha256(self._sources + repr(ingredients).encode()).hexdigest()[:16]

    def objects(self, sources, commands):
        folder = self._place(sources, commands.compile)
        done = folder / "objects.txt"
        if not done.exists():
            folder.mkdir(parents=True, exist_ok=True)
            done.write_text("\n".join(map(str, compiling.compile_all(sources, commands, folder))), "utf-8")
        return done.read_text("utf-8").splitlines()

    def link(self, objects, commands):
        target = self._place(objects).with_suffix(".so")
        if not target.exists():
            os.replace(compiling.link(objects, commands, target.with_suffix(".part")), target)
        return target

    def for_card(self, architecture, is_sanitized=False):
        """`architecture` is such as 80, 90 or 90a."""
        targets = [f"-gencode=arch=compute_{architecture},code=sm_{architecture}"]
        flags = [f"-I{BARE}", "-DBARE_GPU", *[TIGHT, "-lineinfo"] * is_sanitized]
        commands = compiling.nvcc_commands(targets, flags)
        return self.link(self.objects([*KERNELS, *BINDINGS], commands), commands)

    def emulated_kernels(self, flags=(), kernels=KERNELS):
        # The emulation itself is not under test, and is where the time goes.
        own = self.objects(sorted(EMULATION.glob("*.cc")), emulation_commands(["-O3"]))
        return [*own, *self.objects(kernels, emulation_commands(flags))]

    def emulated(self, is_sanitized=False, changed=None):
        """`changed` is a file to use in place of the kernels of that name."""
        sanitizer = ADDRESS_SANITIZER * is_sanitized
        flags = [*sanitizer, TIGHT] * is_sanitized
        objects = self.emulated_kernels(flags)
        if changed:
            objects = [path for path in objects if not path.endswith(f"cuda_{changed.name}.o")]
            # It runs one short check, so compiling is most of its time.
            objects += self.objects([changed], emulation_commands([*flags, "-O0"]))
        commands = emulation_commands([f"-I{BARE}", "-DBARE_GPU", *flags], sanitizer)
        return self.link([*objects, *self.objects(BINDINGS, commands)], commands)

    def for_cpu(self):
        sources = [
            *sorted(SOURCE.glob("cpu/**/*.cc")),
            *sorted(SOURCE.glob("bindings/*.cc")),
            BARE / "bridge.cc",
        ]
        commands = compiling.cxx_commands([f"-I{BARE}"])
        return self.link(self.objects(sources, commands), commands)

    def install_drafting(self):
        """The library of the drafter `auto` needs no Paddle. It goes where an editable install puts it."""
        target = ROOT / "predictor/ops/drafting.so"
        if not target.exists():
            commands = compiling.cxx_commands()
            compiling.link(self.objects(sorted(SOURCE.glob("drafting/*.cc")), commands), commands, target)
