"""OpenVINO GenAI, from the same GGUF files as llama.cpp. It reads no bf16, so that format is float16."""

import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai

from benchmarks.engines.gguf_files import gguf_file
from benchmarks.engines.timing import Stopwatch

KINDS = {"bf16": "f16", "int8": "Q8_0", "int4": "Q4_0", "Q8_0": "Q8_0", "Q4_0": "Q4_0"}


class Streamer(genai.StreamerBase):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.watch = Stopwatch()

    def write(self, tokens: int | list[int]) -> Any:
        self.watch.emit([tokens] if isinstance(tokens, int) else tokens)
        return genai.StreamingStatus.RUNNING

    def end(self) -> None:
        """The last token's time is already taken."""


class Engine:
    def __init__(
        self, folder: str, model: str, format: str, threads: int, gguf: str, cache: str, end_tokens: list[int]
    ) -> None:
        if format not in KINDS:
            raise ValueError(f"it has no {format} weights")
        self._path = Path(cache) / f"{model}-openvino-{KINDS[format]}"
        if not self._path.exists():
            with tempfile.TemporaryDirectory(dir=cache) as temporary:
                link = Path(temporary) / "converted" / "model.gguf"  # the result is saved beside its source
                link.parent.mkdir()
                link.symlink_to(gguf_file(folder, gguf, model, KINDS[format]))
                genai.LLMPipeline(str(link), "CPU", enable_save_ov_model=True)
                link.unlink()
                os.replace(link.parent, self._path)
        self._threads, self._end_tokens = threads, end_tokens
        self._pipelines: dict[bool, Any] = {}
        self._lookups: dict[str, int] = {}
        self.about = {"description": f"OpenVINO GenAI {genai.__version__}, from {KINDS[format]}"}

    def start(self, side: str, options: dict[str, Any]) -> None:
        self._lookups[side] = lookup = options.get("lookup", 0)
        if bool(lookup) not in self._pipelines:
            scheduler = genai.SchedulerConfig()
            scheduler.enable_prefix_caching = False  # or a repeated prompt would skip its prefill
            scheduler.max_num_batched_tokens = 8192
            self._pipelines[bool(lookup)] = genai.LLMPipeline(
                str(self._path),
                "CPU",
                scheduler_config=scheduler,
                INFERENCE_NUM_THREADS=self._threads,
                **({"prompt_lookup": True} if lookup else {}),
            )
            self.generate(side, [{"ids": list(range(100, 108))}], 4, True)

    def generate(
        self, side: str, prompts: list[dict[str, Any]], max_tokens: int, ignore_eos: bool
    ) -> dict[str, Any]:
        lookup, ids = self._lookups[side], np.array([prompts[0]["ids"]], np.int64)
        config = genai.GenerationConfig(max_new_tokens=max_tokens, ignore_eos=ignore_eos)
        config.stop_token_ids = set() if ignore_eos else set(self._end_tokens)
        if lookup:
            config.num_assistant_tokens, config.max_ngram_size = lookup, 3
        inputs = genai.TokenizedInputs(openvino.Tensor(ids), openvino.Tensor(np.ones_like(ids)))
        streamer = Streamer()
        self._pipelines[bool(lookup)].generate(inputs, config, streamer)
        return streamer.watch.result()
