"""ik_llama.cpp, from the wheel of ik-llama-cpp-python, with its weights repacked as they load."""

import ctypes
from importlib.metadata import version
from typing import Any

import numpy as np
from ik_llama_cpp import _ctypes_api as llama

from benchmarks.engines.ggml import GgmlEngine
from benchmarks.engines.gguf_files import KINDS, gguf_file


class Engine(GgmlEngine):
    def __init__(
        self, folder: str, model: str, format: str, threads: int, gguf: str, end_tokens: list[int], **_: Any
    ) -> None:
        parameters = llama.llama_model_default_params()
        parameters.repack_tensors, parameters.use_mmap = True, False
        super().__init__(
            llama, gguf_file(folder, gguf, model, KINDS[format]), parameters, threads, end_tokens
        )
        self.about = {"description": f"ik-llama-cpp-python {version('ik-llama-cpp-python')}, {KINDS[format]}"}

    def _parameters(self, flash_attention: bool) -> Any:
        parameters = llama.llama_context_default_params()
        parameters.flash_attn = flash_attention
        return parameters

    def _forget(self, context: Any, start: int) -> None:
        llama._lib.llama_kv_cache_seq_rm(ctypes.c_void_p(context), 0, start, -1)

    def _look_up(self, text: Any, length: int) -> Any:
        """The package has no lookup, so this follows llama-cpp-python's: the longest n-gram's first match."""
        for size in range(min(3, len(text) - 1), 0, -1):
            windows = np.lib.stride_tricks.sliding_window_view(text[:-1], size)
            if len(found := np.flatnonzero((windows == text[-size:]).all(1))):
                return text[found[0] + size :][:length]
        return text[:0]
