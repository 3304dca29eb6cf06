"""The closing lines of a run."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from predictor.cli.console import say, show
from predictor.options.declaration import given_names

if TYPE_CHECKING:
    from predictor import Generation, PredictorArgument

WAS_CUT = "the prompt lost its beginning to fit src_length"


def unasked_cut(generation: Generation, arguments: PredictorArgument) -> str | None:
    """A warning, if the answer ran into a limit other than a max_length that the user chose."""
    if generation.finish_reason != "length" or arguments.ignore_eos or arguments.benchmark:
        return None
    cut = f"the answer was cut at {_count(len(generation.token_ids), 'token')}"
    if len(generation.token_ids) < arguments.max_length:
        return f"{cut}, where the context ends; shorten the prompt, or see total_max_length"
    return None if "max_length" in given_names(arguments) else f"{cut}, the default; raise --max_length"


@dataclass
class Summary:
    """Totals over the answers so far. Rates are over the time from its creation to the latest answer."""

    answers: int = 0
    failed: int = 0
    prompts_cut: int = 0
    at_limit: int = 0
    prompt_tokens: int = 0
    tokens: int = 0
    steps: int = 0
    drafted: int = 0
    accepted: int = 0
    seconds: float = 0.0
    load_seconds: float | None = None  # where one prompt is answered, whose times are then given apart
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    started: float = field(default_factory=time.perf_counter)

    def add(self, generation: Generation) -> None:
        self.seconds = time.perf_counter() - self.started
        if generation.error is not None:
            self.failed += 1
            return
        self.answers += 1
        self.prompts_cut += generation.prompt_was_cut
        self.at_limit += generation.finish_reason == "length"
        self.prompt_tokens += generation.stats.prompt_tokens
        self.tokens += len(generation.token_ids)
        self.prefill_seconds += generation.stats.prefill_s
        self.decode_seconds += generation.stats.decode_s
        self.steps += generation.stats.steps
        self.drafted += generation.stats.drafted
        self.accepted += generation.stats.accepted

    def report(self, arguments: PredictorArgument) -> None:
        say(self.line())
        if arguments.benchmark:
            show(self.benchmark_line(arguments.batch_size) + "\n")

    def line(self) -> str:
        drafts = "nothing drafted"
        if self.drafted:
            drafts = f"{self.accepted / self.drafted:.0%} of {_count(self.drafted, 'draft token')} accepted"
        return (
            f"{_count(self.answers, 'answer')}, {_count(self.tokens, 'token')} in {self.seconds:.1f} s: "
            f"{_ratio(self.tokens, self.seconds):.1f} tokens/s, "
            f"{_ratio(self.tokens, self.steps):.2f} tokens a step, {drafts}; "
            f"{_count(self.prompts_cut, 'prompt')} cut, "
            f"{_count(self.at_limit, 'answer')} hit the length limit"
            + (f", {self.failed} failed" if self.failed else "")
            + self._times()
        )

    def _times(self) -> str:
        """As llama.cpp counts them: the first token is the prompt's. A batch's times would overlap."""
        if self.load_seconds is None or self.answers != 1:
            return ""
        return (
            f"; load {1000 * self.load_seconds:.0f} ms, "
            f"prompt {_phase(self.prompt_tokens, self.prefill_seconds)}, "
            f"generation {_phase(max(self.tokens - 1, 0), self.decode_seconds)}"
        )

    def benchmark_line(self, batch_size: int) -> str:
        """The figures of PaddleNLP's --benchmark. Lengths are means over the answers."""
        return (
            f"Input length: {_ratio(self.prompt_tokens, self.answers):.0f}, "
            f"output length: {_ratio(self.tokens, self.answers):.0f}, "
            f"batch size: {min(batch_size, self.answers)}, "
            f"IPS: {_ratio(self.tokens, self.seconds):.3f} tokens/s, "
            f"QPS: {_ratio(self.answers, self.seconds):.3f} requests/s"
        )


def _phase(tokens: int, seconds: float) -> str:
    return f"{1000 * seconds:.0f} ms / {_count(tokens, 'token')} ({_ratio(tokens, seconds):.2f} tokens/s)"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _ratio(amount: float, per: float) -> float:
    return amount / per if per else 0.0
