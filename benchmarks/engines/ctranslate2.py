"""CTranslate2, for prefill. On a CPU it has no 16-bit floats, so bf16 meets its float32."""

import json
import os
from pathlib import Path
from typing import Any

import ctranslate2

from benchmarks.engines.timing import Stopwatch

KINDS = {"bf16": "float32", "int8": "int8"}


class Engine:
    def __init__(self, folder: str, model: str, format: str, threads: int, cache: str, **_: Any) -> None:
        if format not in KINDS:
            raise ValueError(f"it has no {format} weights on a CPU")
        path = Path(cache) / f"{model}-ctranslate2-{KINDS[format]}"
        if not path.exists():
            converter = ctranslate2.converters.TransformersConverter(folder)
            converter.convert(f"{path}.part", quantization=KINDS[format], force=True)
            os.replace(f"{path}.part", path)
        self._generator = ctranslate2.Generator(str(path), compute_type=KINDS[format], intra_threads=threads)
        self._vocabulary = json.loads((path / "vocabulary.json").read_bytes())
        self.about = {"description": f"CTranslate2 {ctranslate2.__version__}, {KINDS[format]}"}

    def start(self, side: str, options: dict[str, Any]) -> None:
        self.generate(side, [{"ids": list(range(100, 108))}], 1, True)

    def generate(
        self, side: str, prompts: list[dict[str, Any]], max_tokens: int, ignore_eos: bool
    ) -> dict[str, Any]:
        tokens = [self._vocabulary[token] for token in prompts[0]["ids"]]
        watch = Stopwatch()
        self._generator.generate_batch(
            [tokens],
            max_length=max_tokens,
            min_length=max_tokens if ignore_eos else 0,
            include_prompt_in_result=False,
            callback=lambda step: watch.emit([step.token_id]),
        )
        return watch.result()
