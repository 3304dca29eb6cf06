"""The figures that the project aims for, with two threads."""

from typing import NamedTuple


class Target(NamedTuple):
    bound: float
    at_most: bool = False

    def is_met(self, value: float) -> bool:
        return value <= self.bound if self.at_most else value >= self.bound


# A Q8_0 or Q4_0 file has the speed targets of our own format of its size.
OWN_FORMAT = {"Q8_0": "int8", "Q4_0": "int4"}
BANDWIDTH_SHARE = {"bf16": 0.85, "int8": 0.85, "int4": 0.75}
ROW_COSTS = {4: {"bf16": 1.1, "int8": 1.25, "int4": 1.7}, 8: {"bf16": 1.7, "int8": 2.2, "int4": 3.0}}
BATCH_OF_EIGHT = Target(4)
DIVERGENCE = Target(1.1, at_most=True)
FIRST_TOKEN_SECONDS = Target(1, at_most=True)  # less the import of Paddle
FIRST_TOKEN_OVER_LLAMA_CPP = Target(1.5, at_most=True)
MEMORY_OVER_FILE, MIB_BEYOND_FILE = 1.05, Target(550, at_most=True)
INT8_PREFILL_OVER_CTRANSLATE2 = Target(1.15)
OVERHEAD_MB = Target(600, at_most=True)
DRAFTING_SHARE = Target(0.03, at_most=True)
REFERENCE = Target(1.7)
NEVER_SLOWER = Target(0.97)

# By model, format, kind of method and workload.
OVER_OWN_PLAIN = {
    ("360M", "bf16", "auto", "spec_bench"): 1.5,
    ("360M", "bf16", "auto", "edits"): 4,
    ("360M", "int8", "auto", "spec_bench"): 1.35,
    ("360M", "int8", "auto", "edits"): 3,
    ("1.7B", "bf16", "auto with a draft model", "spec_bench"): 2.1,
    ("1.7B", "bf16", "auto with a draft model", "edits"): 4,
    ("360M", "bf16", "ngram", "edits"): 3,
    ("granite", "Q4_K_M", "auto", "spec_bench"): 1.2,
    ("granite", "Q4_K_M", "auto", "edits"): 2,
    ("granite", "int8", "auto", "spec_bench"): 1.2,
    ("granite", "int8", "auto", "edits"): 2,
}
OVER_FASTEST_PEER = {  # without AVX-512, and with it
    ("360M", "bf16", "auto", "spec_bench"): (2.2, 3),
    ("360M", "int8", "auto", "spec_bench"): (2.2, 3),
    ("360M", "bf16", "auto", "edits"): (1.5, 1.5),
    ("360M", "int8", "auto", "edits"): (1.5, 1.5),
    ("1.7B", "Q4_K_M", "auto", "spec_bench"): (2, 2.5),
    ("1.7B", "Q4_K_M", "auto", "edits"): (2.5, 4.5),
}


def over_fastest_peer(key: tuple[str, str, str, str], kernels: str) -> Target | None:
    return Target(OVER_FASTEST_PEER[key]["avx512" in kernels]) if key in OVER_FASTEST_PEER else None


def prefill_over_llama_cpp(model: str, format: str) -> Target:
    return Target(
        1.5 if model in ("granite", "Qwen3.5-0.8B") else {"bf16": 1.4, "Q1_0": 1.0}.get(format, 2.0)
    )


def plain_over_llama_cpp(model: str, format: str) -> Target:
    if format == "Q1_0":
        return Target(1)
    return Target(1.15 if (model, format) == ("1.7B", "int8") else 1.3)


def over_own_plain(key: tuple[str, str, str, str], temperature: float, batch_size: int) -> Target | None:
    kind, workload = key[2:]
    if kind == "useless" or (kind.startswith("auto") and (workload == "no_repeats" or batch_size == 8)):
        return NEVER_SLOWER
    if batch_size > 1:
        return None
    if temperature:
        return Target(1.35) if (temperature, *key[2:]) == (0.7, "auto", "spec_bench") else None
    return Target(OVER_OWN_PLAIN[key]) if key in OVER_OWN_PLAIN else None
