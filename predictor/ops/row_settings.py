"""The sampling op's settings. custom_ops/common/sampling.h has the same fields in the same order."""

from typing import NamedTuple


class RowSettings(NamedTuple):
    """One row's line in the sampling op's settings. Each start and count is a range of its token pool."""

    temperature: float  # 0 is greedy
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    key_low: int
    key_high: int
    prompt_start: int = 0
    prompt_count: int = 0
    output_start: int = 0
    output_count: int = 0
    path_start: int = 0
    path_count: int = 0
    banned_start: int = 0
    banned_count: int = 0
    asked_start: int = 0
    asked_count: int = 0
    biased_start: int = 0  # distinct tokens, whose logits first gain the op's biases from `first_bias` on
    biased_count: int = 0
    first_bias: int = 0
    # Unless 0, llama.cpp's order: min-p follows top-p, and what is kept is weighed again at this temperature.
    late_temperature: float = 0
    late_biases: int = 0  # how many of the last biased tokens gain theirs only after the penalties
    mask: int = 0  # unless 0, which of the op's masks, from 1, has the tokens that the row may draw
    # Unless 0, the summary's last entry is (-1, the entropy of the final distribution, that of the raw one).
    wants_entropy: int = 0
