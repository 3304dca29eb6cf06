"""predictor itself. Decoding goes through the public class, as a user's would."""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.divergence import mean_divergence
from benchmarks.engines.gguf_files import SHARED_FILE_FORMATS
from predictor import Predictor, PredictorArgument
from predictor.evaluation.internals import DraftingClock, SharedModels, engine_of, submit, tokenizer_of
from predictor.evaluation.passes import forced_logits, measure_passes
from predictor.ops.operands import Matrix
from predictor.ops.program import Attention

STORAGE = {
    "float32": {"dtype": "float32"},
    "bf16": {"dtype": "bfloat16"},
    "int8": {"quant_type": "weight_only_int8"},
    "int4": {"quant_type": "weight_only_int4"},
    **{format: {} for format in SHARED_FILE_FORMATS},
}

STEPS_A_TURN = 4


def _arrays(part: Any) -> Iterator[Any]:
    """The matrices and vectors in a model's weights, however they nest."""
    if isinstance(part, tuple | list) and not isinstance(part, Matrix):
        for inner in part:
            yield from _arrays(inner)
    elif hasattr(part, "shape"):
        yield part


class Engine:
    def __init__(self, folder: str, format: str, threads: int, **_: Any) -> None:
        self._shared = {"model_name_or_path": folder, "num_threads": threads, **STORAGE[format]}
        self._models = SharedModels()
        self._sides: dict[str, tuple[Predictor, DraftingClock]] = {}
        self._bare = self._fresh({"chat_template": "none"})
        self._bare.generate(["Hm?"], max_length=4)
        self._runner = engine_of(self._bare).runner
        self.about = {"description": self._bare.describe(), "kernels": self._runner.ops.name, **self._sizes()}

    def _fresh(self, options: dict[str, Any]) -> Predictor:
        values: dict[str, Any] = {"speculate_method": "none", **self._shared, **options}
        return self._models.fresh(PredictorArgument(**values))

    def _sizes(self) -> dict[str, float]:
        model = self._runner.model
        parts, ops = (
            list(_arrays([own for own in model.instructions if not isinstance(own, Attention)])),
            model.ops,
        )
        count = size = 0
        for part in {id(part): part for part in parts}.values():
            is_matrix = isinstance(part, Matrix)
            count += part.outputs * part.inputs if is_matrix else part.shape[0]
            size += ops.matrix_bytes(part.shape) if is_matrix else 4 * part.shape[0]
        return {"weight_bytes": size, "bits_per_weight": 8 * size / count}

    def start(self, side: str, options: dict[str, Any]) -> None:
        """A new predictor under this name, with a drafter that has seen nothing."""
        predictor = self._fresh(options)
        self._sides[side] = predictor, DraftingClock(predictor)

    def generate_together(
        self, sides: list[str], prompts: list[dict[str, Any]], max_tokens: int, ignore_eos: bool
    ) -> list[dict[str, Any]]:
        """Whichever side is behind takes the next few steps, so all meet the same load on the machine."""
        shared = {"max_length": max_tokens, "min_length": 0, "ignore_eos": ignore_eos}
        jobs = {}
        for side in sides:
            predictor, clock = self._sides[side]
            clock.seconds = 0.0
            jobs[side] = [
                submit(predictor, prompt["text"], shared | prompt["settings"]) for prompt in prompts
            ]
            if [job.request.tokens for job in jobs[side]] != [prompt["ids"] for prompt in prompts]:
                raise ValueError("this side tokenizes the prompt differently")
        elapsed = dict.fromkeys(sides, 0.0)
        while unfinished := [side for side in sides if not all(job.has_ended for job in jobs[side])]:
            side = min(unfinished, key=lambda side: sum(job.request.output_length for job in jobs[side]))
            started = time.perf_counter()
            for _ in range(STEPS_A_TURN):
                engine_of(self._sides[side][0]).step()
            elapsed[side] += time.perf_counter() - started
        if faults := [job.fault for own in jobs.values() for job in own if job.fault]:
            raise faults[0]
        return [self._describe([job.result for job in jobs[side]], elapsed[side], side) for side in sides]

    def _describe(self, results: list[Any], elapsed: float, side: str) -> dict[str, Any]:
        first = min(result.stats.prefill_s for result in results)
        return {
            "answers": [result.token_ids for result in results],
            "texts": [result.text for result in results],
            "logprobs": [result.logprobs for result in results],
            "first_s": first,
            "decode_s": elapsed - first,
            "steps": sum(result.stats.steps for result in results),
            "drafting_s": self._sides[side][1].seconds,
        }

    def hold(self, side: str, prompt: dict[str, Any]) -> None:
        """Prefills a prompt, for `advance` to go on from."""
        self._held = self._sides[side][0].stream_predict(
            prompt["text"], ignore_eos=True, **prompt["settings"]
        )
        next(self._held)

    def advance(self, side: str, tokens: int) -> float:
        engine, started = engine_of(self._sides[side][0]), time.perf_counter()
        for _ in range(tokens):
            if not engine.scheduler.running:
                raise ValueError("the answer reached the end of the context")
            engine.step()
        return time.perf_counter() - started

    def tokenize(self, prompts: list[Any], bare_length: int | None = None) -> list[list[int]]:
        """With `bare_length`, each prompt's last so many tokens, without the chat template."""
        tokenizer = tokenizer_of(self._bare if bare_length else self._fresh({}))
        return [tokenizer.encode_prompt(prompt, bare_length).token_ids for prompt in prompts]

    def row_costs(self) -> dict[str, Any]:
        costs = measure_passes(self._runner, repeats=15)
        return costs._asdict() | {"bytes_per_pass": self._runner.model.bytes_per_pass}

    def memory(self, side: str) -> dict[str, int]:
        words = Path("/proc/self/status").read_text().split()
        runner = engine_of(self._sides[side][0]).runner
        return {
            "peak": int(words[words.index("VmHWM:") + 1]) * 1024,
            "cache": runner.cache.touched_bytes,
        }

    def _logits(self, windows: list[list[int]]) -> Iterator[NDArray[Any]]:
        for window in windows:
            for _, logits in forced_logits(self._runner, window, 1):
                yield from logits.numpy()[:-1]

    def save_logits(self, windows: list[list[int]], path: str) -> None:
        np.save(f"{path}.part.npy", np.stack(list(self._logits(windows))))
        os.replace(f"{path}.part.npy", path)

    def divergence(self, windows: list[list[int]], reference_file: str) -> float:
        return mean_divergence(reference_file, self._logits(windows))
