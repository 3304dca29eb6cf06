"""Some rows of the hidden states that a pass tapped, left on the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from predictor.ops.interface import Ops
from predictor.ops.operands import Tensor


@dataclass(frozen=True, eq=False)
class HiddenStates:
    tensor: Tensor  # [rows of the pass, depths * hidden_size]
    depths: int
    rows: Sequence[int]

    def part(self, start: int, count: int) -> "HiddenStates":
        return HiddenStates(self.tensor, self.depths, self.rows[start : start + count])

    def numpy(self) -> NDArray[Any]:
        """[rows, depths, hidden_size]"""
        states: NDArray[Any] = self.tensor.numpy()[list(self.rows)]
        return states.reshape(len(states), self.depths, -1)


def gathered(parts: Sequence[HiddenStates], ops: Ops) -> HiddenStates:
    """All their rows. If they are of several passes, as after a head was idle, they go through the host."""
    first = parts[0]
    if all(part.tensor is first.tensor for part in parts):
        return HiddenStates(first.tensor, first.depths, [row for part in parts for row in part.rows])
    states = np.concatenate([part.numpy() for part in parts])
    return HiddenStates(ops.tensor(states.reshape(len(states), -1)), first.depths, range(len(states)))
