"""llama.cpp, as llama-cpp-python builds it."""

from typing import Any

import llama_cpp as llama
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

from benchmarks.engines.ggml import GgmlEngine
from benchmarks.engines.gguf_files import KINDS, gguf_file


class Engine(GgmlEngine):
    def __init__(
        self, folder: str, model: str, format: str, threads: int, gguf: str, end_tokens: list[int], **_: Any
    ) -> None:
        path = gguf_file(folder, gguf, model, KINDS[format])
        super().__init__(llama, path, llama.llama_model_default_params(), threads, end_tokens)
        size, count = llama.llama_model_size(self._model), llama.llama_model_n_params(self._model)
        self.about = {
            "description": f"llama-cpp-python {llama.__version__}, {KINDS[format]}",
            "system": llama.llama_print_system_info().decode(),
            "bits_per_weight": 8 * size / count,
        }

    def _parameters(self, flash_attention: bool) -> Any:
        parameters = llama.llama_context_default_params()
        parameters.flash_attn_type = int(flash_attention)
        return parameters

    def _forget(self, context: Any, start: int) -> None:
        llama.llama_memory_seq_rm(llama.llama_get_memory(context), 0, start, -1)

    def _look_up(self, text: Any, length: int) -> Any:
        return LlamaPromptLookupDecoding(max_ngram_size=3, num_pred_tokens=length)(text)
