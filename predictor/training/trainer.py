"""Fits a head to recorded answers. Step n depends only on the records, the seed, n and the total of steps."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from predictor.drafters.head.network import output_rows
from predictor.model_loader.decoder import Decoder
from predictor.ops.framework import paddle
from predictor.ops.operands import Tensor
from predictor.training.features import features
from predictor.training.network import Network, Weights

BATCH_ROWS = 512
LEARNING_RATE, USUAL_WIDTH = 3e-3, 256  # a wider head learns at a rate that much lower
WARM_UP_STEPS = 20
TABLE_RATE = 10  # times that, for the bias's table, as a step reaches few of its rows
BETAS, WEIGHT_DECAY = (0.9, 0.98), 0.1
TEACHER_TEMPERATURE = 0.5  # a sharpened target is nearer to what gets accepted
DISTANCE_SHARE = 0.5  # of the loss that is the L1 distance; the rest is cross-entropy
JUDGED_ROWS = 2048
MOMENT = "moment."


class Trainer:
    def __init__(self, records: NDArray[Any], first: int, target: Decoder, state: Weights, seed: int) -> None:
        """The records before `first` are held out. `state` is starting weights, or what `state()` gave."""
        self._records, self._first, self._target, self._seed = records, first, target, seed
        self._answers, self._tokens = np.array(records["answer"]), np.array(records["token"])
        self._row_of = output_rows(state["vocabulary"], target.config.vocab_size)
        self._other = len(state["vocabulary"])
        self._length, width = state["slot_bias"].shape
        self._rate = LEARNING_RATE * min(1, USUAL_WIDTH / width)
        weights = {name: array for name, array in state.items() if not name.startswith(MOMENT)}
        self.network = network = Network(weights, target.ops)
        self._moments = {
            name: network.tensor(state[name] if name in state else np.zeros(part.shape, np.float32))
            for index, (_, part) in enumerate(network.parameters)
            for name in (f"{MOMENT}{index}.first", f"{MOMENT}{index}.second")
        }

    def state(self) -> Weights:
        return self.network.weights() | {name: moment.numpy() for name, moment in self._moments.items()}

    def step(self, number: int, total: int | None) -> float:
        """Takes step `number`, from 0, and returns its loss. `total` must be known from halfway on."""
        starts = np.random.default_rng([self._seed, number]).integers(
            self._first, len(self._records), BATCH_ROWS
        )
        # A later position counts for less, so it is trained on fewer rows, which saves most of the work.
        logits, places, is_real = self._logits(starts, [BATCH_ROWS >> min(k, 4) for k in range(self._length)])
        logprobs = self._records["top_logprobs"][places]
        teacher = np.exp((logprobs - logprobs[:, :1]) / TEACHER_TEMPERATURE)
        teacher *= is_real[:, None] / teacher.sum(1, keepdims=True)
        rows, tensor = self._row_of[self._records["top_tokens"][places]], self.network.tensor
        own = paddle.take_along_axis(paddle.nn.functional.softmax(logits), tensor(rows), 1, broadcast=False)
        cross_entropy = -(tensor(teacher) * paddle.log(own + 1e-9)).sum()
        overlap = paddle.minimum(own, tensor(teacher * (rows != self._other))).sum()
        distance = 2 * (float(is_real.sum()) - overlap)
        loss = ((1 - DISTANCE_SHARE) * cross_entropy + DISTANCE_SHARE * distance) / len(places)
        loss.backward()
        share = min(1, (number + 1) / WARM_UP_STEPS) * (min(1, 2 * (1 - number / total)) if total else 1)
        self._update(self._rate * share, number)
        return float(loss)

    def acceptance(self) -> list[float]:
        """On held-out answers, how often each position's top guess is right when those before it were."""
        if not self._first:  # they have all failed
            return [0.0] * self._length
        starts = np.arange(0, self._first, -(-self._first // JUDGED_ROWS))
        hits, tries = np.zeros(self._length), np.zeros(self._length)
        for some in np.array_split(starts, -(-len(starts) // 256)):
            with paddle.no_grad():
                logits, places, is_real = self._logits(some, [len(some)] * self._length)
            is_right = logits.numpy()[:, :-1].argmax(1) == self._row_of[self._tokens[places]]
            is_real = is_real.reshape(self._length, -1)
            stands = np.logical_and.accumulate(is_right.reshape(is_real.shape) & is_real)
            hits += stands.sum(1)
            tries += (is_real & np.vstack([is_real[:1], stands[:-1]])).sum(1)
        return [round(float(rate), 3) for rate in hits / np.maximum(tries, 1)]

    def _logits(self, starts: NDArray[Any], counts: list[int]) -> tuple[Tensor, NDArray[Any], NDArray[Any]]:
        """Also, for each row, the record that it should foresee, and whether the answer goes on that far."""
        last = len(self._records) - 1
        previous = [
            self._row_of[self._tokens[np.minimum(starts[:n] + k, last)]] for k, n in enumerate(counts)
        ]
        origins = np.concatenate([starts[:n] for n in counts])
        wanted = origins + np.repeat(np.arange(len(counts)), counts) + 1
        places = np.minimum(wanted, last)
        is_real = (wanted <= last) & (self._answers[places] == self._answers[origins])
        hidden, target = self._records["hidden"][starts].astype(np.float32), self._target
        joined = features(hidden, self._tokens[starts], target)
        return self.network.logits(joined, previous), places, is_real

    def _update(self, rate: float, number: int) -> None:
        """AdamW's own op. The optimizer class keys its state by names that differ from run to run."""

        def scalar(value: float) -> Tensor:
            return self.network.tensor(np.array([value], np.float32))

        moments = iter(self._moments.values())
        with paddle.no_grad():
            for name, part in self.network.parameters:
                is_table = name == "bias_down"
                operands = (part, part.grad, scalar(rate * (TABLE_RATE if is_table else 1)))
                state = (next(moments), next(moments), None, *(scalar(b ** (number + 1)) for b in BETAS))
                settings = (*BETAS, 1e-8, 1.0, WEIGHT_DECAY, not is_table and name != "slot_bias")
                paddle._C_ops.adamw_(
                    *operands, *state, None, None, *settings, False, 1000, False, False, False
                )
                part.clear_gradient(False)
