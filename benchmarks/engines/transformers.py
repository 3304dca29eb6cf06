"""transformers on PyTorch."""

from typing import Any

import torch
import transformers

from benchmarks.engines.timing import Stopwatch


class Streamer:
    def __init__(self) -> None:
        self.watch = Stopwatch()
        self._has_prompt = False  # the first call brings the prompt

    def put(self, tokens: Any) -> None:
        if self._has_prompt:
            self.watch.emit(tokens.flatten().tolist())
        self._has_prompt = True

    def end(self) -> None:
        """The last token's time is already taken."""


class Engine:
    def __init__(self, folder: str, format: str, threads: int, end_tokens: list[int], **_: Any) -> None:
        if format != "bf16":
            raise ValueError(f"it has no {format} weights on a CPU without further packages")
        torch.set_num_threads(threads)
        self._model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
        self._end_tokens = end_tokens
        self._lookups: dict[str, int] = {}
        self.about = {"description": f"transformers {transformers.__version__}, torch {torch.__version__}"}

    def start(self, side: str, options: dict[str, Any]) -> None:
        self._lookups[side] = options.get("lookup", 0)
        self.generate(side, [{"ids": list(range(100, 108))}], 2, True)

    def generate(
        self, side: str, prompts: list[dict[str, Any]], max_tokens: int, ignore_eos: bool
    ) -> dict[str, Any]:
        ids, lookup = torch.tensor([prompts[0]["ids"]]), self._lookups[side]
        streamer = Streamer()
        with torch.inference_mode():
            self._model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                do_sample=False,
                max_new_tokens=max_tokens,
                min_new_tokens=max_tokens if ignore_eos else None,
                eos_token_id=self._end_tokens,
                streamer=streamer,
                **({"prompt_lookup_num_tokens": lookup, "max_matching_ngram_size": 3} if lookup else {}),
            )
        return streamer.watch.result()
