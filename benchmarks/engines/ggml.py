"""llama.cpp or a fork, through its C interface, since their classes add Python's time to every token."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.divergence import mean_divergence
from benchmarks.engines.timing import Stopwatch

BATCH = 512


class Context:
    """One sequence's cache."""

    def __init__(self, api: Any, model: Any, parameters: Any, forget: Callable[[Any, int], None]) -> None:
        self._api, self.pointer = api, api.llama_init_from_model(model, parameters)
        if not self.pointer:
            raise RuntimeError("it could not make a context")
        self._forget_from = partial(forget, self.pointer)
        self._batch = api.llama_batch_init(BATCH, 0, 1)
        self._vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))

    def feed(self, tokens: Sequence[int], start: int, scored: int) -> NDArray[Any]:
        """Replaces the cache from `start` on. Returns logits of the last `scored` rows of the last batch."""
        self._forget_from(start)
        batch = self._batch
        for first in range(0, len(tokens), BATCH):
            batch.n_tokens = min(BATCH, len(tokens) - first)
            for row, index in enumerate(range(first, first + batch.n_tokens)):
                batch.token[row], batch.pos[row] = tokens[index], start + index
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, 0
                batch.logits[row] = index >= len(tokens) - scored
            if self._api.llama_decode(self.pointer, batch):
                raise RuntimeError("llama_decode failed")
        return np.ctypeslib.as_array(
            self._api.llama_get_logits_ith(self.pointer, batch.n_tokens - scored), (scored, self._vocabulary)
        )


class GgmlEngine(ABC):
    def __init__(self, api: Any, path: str, parameters: Any, threads: int, end_tokens: list[int]) -> None:
        api.llama_backend_init()
        self._api, self._model = api, api.llama_model_load_from_file(os.fsencode(path), parameters)
        if not self._model:
            raise RuntimeError(f"it could not load {path}")
        self._threads, self._end_tokens = threads, end_tokens
        self._sides: dict[str, tuple[Context, int]] = {}
        self._held: dict[str, list[int]] = {}

    @abstractmethod
    def _parameters(self, flash_attention: bool) -> Any:
        """Of a context."""

    @abstractmethod
    def _forget(self, context: Any, start: int) -> None: ...

    @abstractmethod
    def _look_up(self, text: NDArray[np.intc], length: int) -> NDArray[np.intc]: ...

    def start(self, side: str, options: dict[str, Any]) -> None:
        if side in self._sides:
            self._api.llama_free(self._sides.pop(side)[0].pointer)
        flash, ubatch = options.get("flash_attention", True), options.get("ubatch", BATCH)
        parameters = self._parameters(flash)
        parameters.n_ctx, parameters.n_batch, parameters.n_ubatch = options["context"], BATCH, ubatch
        parameters.n_threads = parameters.n_threads_batch = self._threads
        context = Context(self._api, self._model, parameters, self._forget)
        context.feed([0], 0, 1)
        self._sides[side] = context, options.get("lookup", 0)

    def generate(
        self, side: str, prompts: list[dict[str, Any]], max_tokens: int, ignore_eos: bool
    ) -> dict[str, Any]:
        (context, lookup), ids = self._sides[side], prompts[0]["ids"]
        ends = [] if ignore_eos else self._end_tokens
        watch = Stopwatch()
        watch.emit([int(context.feed(ids, 0, 1).argmax())])
        while len(watch.tokens) < max_tokens and watch.tokens[-1] not in ends:
            draft = self._look_up(np.array(ids + watch.tokens, np.intc), lookup).tolist() if lookup else []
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
