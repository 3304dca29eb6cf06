"""Holds our logits on a GGUF file against llama.cpp's, at every position of a prompt.

Both engines round activations, each in its own way. So llama.cpp is also held against itself: with a float32
cache, which shows what rounding alone does, and without the adapter, which shows what a mistake would do.
"""

import argparse
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from benchmarks.divergence import divergence
from predictor import PredictorArgument, create_predictor
from predictor.evaluation.internals import engine_of
from predictor.evaluation.passes import forced_logits

PROMPT = "name a long river in asia"
CONTEXT = 256
_FLOAT32_CACHE = ("-fa", "off", "-ctk", "f32", "-ctv", "f32")


class Gap(NamedTuple):
    error: float  # the largest of a row, over that row's length
    divergence: float  # the mean KL divergence, in nats
    same_best: int  # rows

    @classmethod
    def between(cls, expected: NDArray[Any], found: NDArray[Any]) -> "Gap":
        errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
        divergences = [divergence(*rows) for rows in zip(expected, found, strict=True)]
        same = int((expected.argmax(1) == found.argmax(1)).sum())
        return cls(float(errors.max()), float(np.mean(divergences)), same)


def llama_cpp_rows(model: Path, prompt: str, threads: int, *flags: object) -> tuple[list[int], NDArray[Any]]:
    """The prompt's tokens, and the logits after each."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "results.gguf"
        words = ["-m", model, "-p", prompt, "--no-escape", "-c", CONTEXT, "-t", threads, "-o", output]
        run = subprocess.run(["llama-results", *map(str, [*words, *flags])], capture_output=True, check=False)
        if run.returncode:
            raise SystemExit(run.stderr.decode(errors="replace")[-2000:])
        stored = {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(output).tensors}
    return stored["tokens"].tolist(), stored["logits"].reshape(len(stored["tokens"]), -1)


def our_rows(model: Path, adapter: Path | None, tokens: Sequence[int], threads: int) -> NDArray[Any]:
    arguments = PredictorArgument(
        model_name_or_path=str(model),
        lora_path=str(adapter) if adapter else None,
        total_max_length=CONTEXT,
        num_threads=threads,
        speculate_method="none",
    )
    runs = forced_logits(engine_of(create_predictor(arguments)).runner, tokens, 1)
    *earlier, last = (rows.numpy() for _, rows in runs)
    return np.concatenate([*(rows[:-1] for rows in earlier), last])


def compare(model: Path, adapter: Path | None, prompt: str, threads: int) -> tuple[int, dict[str, Gap]]:
    """The number of rows, and how far each side is from llama.cpp."""
    lora = ["--lora", adapter] if adapter else []
    tokens, expected = llama_cpp_rows(model, prompt, threads, *lora)
    sides = {
        "ours": our_rows(model, adapter, tokens, threads),
        "llama.cpp with a float32 cache": llama_cpp_rows(model, prompt, threads, *lora, *_FLOAT32_CACHE)[1],
    }
    if adapter:
        sides["llama.cpp without the adapter"] = llama_cpp_rows(model, prompt, threads)[1]
    return len(tokens), {name: Gap.between(expected, rows) for name, rows in sides.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--lora_path", type=Path)
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    rows, gaps = compare(options.model, options.lora_path, options.prompt, options.threads)
    print(f"{'against llama.cpp':32}{'largest error of a row':>24}{'mean KL':>12}{'same best token':>18}")
    for name, gap in gaps.items():
        print(f"{name:32}{gap.error:24.2%}{gap.divergence:12.5f}{f'{gap.same_best} of {rows}':>18}")


if __name__ == "__main__":
    main()
