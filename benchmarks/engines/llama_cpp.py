"""llama.cpp through its C interface, since the `Llama` class adds Python's time to every token."""

import os
import time
from collections.abc import Iterator, Sequence
from typing import Any

import llama_cpp as llama
import numpy as np
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding
from numpy.typing import NDArray

from benchmarks.divergence import mean_divergence
from benchmarks.engines.gguf_files import KINDS, gguf_file
from benchmarks.engines.timing import Stopwatch

BATCH = 512


class Context:
    """One sequence's cache."""

    def __init__(self, model: Any, threads: int, length: int, flash_attention: bool, ubatch: int) -> None:
        parameters = llama.llama_context_default_params()
        parameters.n_ctx, parameters.n_batch, parameters.n_ubatch = length, BATCH, ubatch
        parameters.n_threads = parameters.n_threads_batch = threads
        parameters.flash_attn_type = int(flash_attention)
        self.pointer = llama.llama_init_from_model(model, parameters)
        if not self.pointer:
            raise RuntimeError("llama.cpp could not make a context")
        self._batch = llama.llama_batch_init(BATCH, 0, 1)
        self._vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def feed(self, tokens: Sequence[int], start: int, scored: int) -> NDArray[Any]:
        """Replaces the cache from `start` on. Returns logits of the last `scored` rows of the last batch."""
        llama.llama_memory_seq_rm(llama.llama_get_memory(self.pointer), 0, start, -1)
        batch = self._batch
        for first in range(0, len(tokens), BATCH):
            batch.n_tokens = min(BATCH, len(tokens) - first)
            for row, index in enumerate(range(first, first + batch.n_tokens)):
                batch.token[row], batch.pos[row] = tokens[index], start + index
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, 0
                batch.logits[row] = index >= len(tokens) - scored
            if llama.llama_decode(self.pointer, batch):
                raise RuntimeError("llama_decode failed")
        return np.ctypeslib.as_array(llama.llama_get_logits(self.pointer), (scored, self._vocabulary))


class Engine:
    def __init__(
        self, folder: str, model: str, format: str, threads: int, gguf: str, end_tokens: list[int], **_: Any
    ) -> None:
        llama.llama_backend_init()
        path = gguf_file(folder, gguf, model, KINDS[format])
        self._model = llama.llama_model_load_from_file(os.fsencode(path), llama.llama_model_default_params())
        if not self._model:
            raise RuntimeError(f"llama.cpp could not load {path}")
        self._threads, self._end_tokens = threads, end_tokens
        self._sides: dict[str, tuple[Context, int]] = {}
        self._held: dict[str, list[int]] = {}
        size, count = llama.llama_model_size(self._model), llama.llama_model_n_params(self._model)
        self.about = {
            "description": f"llama-cpp-python {llama.__version__}, {KINDS[format]}",
            "system": llama.llama_print_system_info().decode(),
            "bits_per_weight": 8 * size / count,
        }

    def start(self, side: str, options: dict[str, Any]) -> None:
        if side in self._sides:
            llama.llama_free(self._sides.pop(side)[0].pointer)
        flash, ubatch = options.get("flash_attention", True), options.get("ubatch", BATCH)
        context = Context(self._model, self._threads, options["context"], flash, ubatch)
        context.feed([0], 0, 1)
        self._sides[side] = context, options.get("lookup", 0)

    def generate(
        self, side: str, prompts: list[dict[str, Any]], max_tokens: int, ignore_eos: bool
    ) -> dict[str, Any]:
        (context, lookup), ids = self._sides[side], prompts[0]["ids"]
        drafter = LlamaPromptLookupDecoding(max_ngram_size=3, num_pred_tokens=lookup)
        ends = [] if ignore_eos else self._end_tokens
        watch = Stopwatch()
        watch.emit([int(context.feed(ids, 0, 1).argmax())])
        while len(watch.tokens) < max_tokens and watch.tokens[-1] not in ends:
            draft = drafter(np.array(ids + watch.tokens, np.intc)).tolist() if lookup else []
            draft = draft[: max_tokens - len(watch.tokens) - 1]
            logits = context.feed(
                [watch.tokens[-1], *draft], len(ids) + len(watch.tokens) - 1, len(draft) + 1
            )
            emitted = []
            for row, guess in zip(logits, [*draft, None], strict=True):
                emitted.append(int(row.argmax()))
                if emitted[-1] != guess or guess in ends:
                    break
            watch.emit(emitted)
        return watch.result()

    def hold(self, side: str, prompt: dict[str, Any]) -> None:
        self._held[side] = [*prompt["ids"], int(self._sides[side][0].feed(prompt["ids"], 0, 1).argmax())]

    def advance(self, side: str, tokens: int) -> float:
        context, text, started = self._sides[side][0], self._held[side], time.perf_counter()
        for _ in range(tokens):
            text.append(int(context.feed(text[-1:], len(text) - 1, 1).argmax()))
        return time.perf_counter() - started

    def divergence(self, windows: list[list[int]], reference_file: str, side: str) -> float:
        def rows() -> Iterator[NDArray[Any]]:
            for window in windows:
                yield from self._sides[side][0].feed(window[:-1], 0, len(window) - 1)

        return mean_divergence(reference_file, rows())
