"""The plain Paddle twin of the sampling op, one row at a time."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from predictor.ops.framework import paddle, share
from predictor.ops.noise import race_times
from predictor.ops.operands import Tensor
from predictor.ops.row_settings import RowSettings


def _span(pool: NDArray[Any], start: float, count: float) -> NDArray[Any]:
    return pool[int(start) : int(start + count)]


def _penalise(
    logits: Tensor, row: RowSettings, pool: NDArray[np.int32], biases: NDArray[np.float64]
) -> Tensor:
    def uses(start: float, count: float) -> Tensor:
        return share(np.bincount(_span(pool, start, count), minlength=logits.shape[0]).astype(np.float64))

    def biased(logits: Tensor, first: float, count: float) -> Tensor:
        gains = np.zeros(logits.shape[0])
        gains[_span(pool, row.biased_start + first, count)] = _span(biases, row.first_bias + first, count)
        return (logits + share(gains)).astype("float32").astype("float64")

    early = row.biased_count - row.late_biases
    logits = biased(logits, 0, early)
    in_answer = uses(row.output_start, row.output_count) + uses(row.path_start, row.path_count)
    anywhere = in_answer + uses(row.prompt_start, row.prompt_count)
    scaled = paddle.where(logits > 0, logits / row.repetition_penalty, logits * row.repetition_penalty)
    logits = paddle.where(anywhere > 0, scaled, logits)
    logits = logits - row.presence_penalty * in_answer.clip(max=1) - row.frequency_penalty * in_answer
    logits = biased(logits, early, row.late_biases) if row.late_biases else logits
    return logits.masked_fill(uses(row.banned_start, row.banned_count) > 0, -np.inf)


def _ranking(logits: Tensor) -> Tensor:
    """Tokens that are not banned, best first. Ties go to the lowest id."""
    return (-logits).argsort(stable=True)[: int((logits > -np.inf).sum())]


def _weights(ranked: Tensor, temperature: float) -> Tensor:
    exponents = (ranked - ranked[0]) / max(temperature, 1e-30)
    return exponents.exp().masked_fill(exponents < -60, 0)  # as in the kernels, which so avoid denormals


def _probabilities(logits: Tensor, ranking: Tensor, row: RowSettings) -> Tensor:
    ranked = logits.index_select(ranking[:1] if row.temperature == 0 else ranking)
    weights = _weights(ranked, row.temperature)
    likely = int((weights >= max(row.min_p, 1e-300)).sum())  # a weight of 0 stays 0 at any later temperature
    kept = min(ranked.shape[0] if row.late_temperature else likely, int(row.top_k) or logits.shape[0])
    if row.top_p < 1:
        mass = weights[:kept].cumsum()
        kept = min(kept, int((mass < row.top_p * mass[-1]).sum()) + 1)
    if row.late_temperature:
        kept, weights = min(kept, likely), _weights(ranked, row.late_temperature)
    return paddle.zeros_like(logits).scatter(ranking[:kept], weights[:kept] / weights[:kept].sum())


def _entropy(probabilities: Tensor) -> float:
    return -float((probabilities * probabilities.clip(min=1e-300).log()).sum())


def summarise_row(
    logits: Tensor,
    row: RowSettings,
    pool: NDArray[np.int32],
    biases: NDArray[np.float64],
    masks: NDArray[np.int32],
    top_count: int,
    asked_width: int,
) -> NDArray[Any]:
    entries = np.tile([-1, 0, -np.inf], (1 + 2 * top_count + asked_width, 1))
    raw = logits.astype("float64")
    shifted = raw - raw.max()
    logprobs = shifted - shifted.exp().sum().log()
    penalised = _penalise(raw, row, pool, biases)
    if row.mask:
        bits = np.unpackbits(masks[int(row.mask) - 1].view(np.uint8), count=raw.shape[0], bitorder="little")
        penalised = penalised.masked_fill(share(bits == 0), -np.inf)
    if logprobs.isnan().any() or not (penalised > -np.inf).any():
        return entries
    ranking = _ranking(penalised)
    probabilities = _probabilities(penalised, ranking, row)
    times = race_times((int(row.key_low), int(row.key_high)), np.arange(raw.shape[0]))
    sections = {
        0: (probabilities / share(times)).argmax().reshape([1]).numpy(),
        1: ranking[:top_count].numpy(),
        1 + top_count: _ranking(raw)[:top_count].numpy(),
        1 + 2 * top_count: _span(pool, row.asked_start, row.asked_count),
    }
    for start, tokens in sections.items():
        columns = [tokens, probabilities.numpy()[tokens], logprobs.numpy()[tokens]]
        entries[start : start + len(tokens)] = np.stack(columns, axis=1)
    if row.wants_entropy:
        entries[-1, 1:] = [_entropy(own) for own in (probabilities, logprobs.exp())]
    return entries
