"""Updates of stacked experts, as one for each expert's own modules."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from numpy.typing import NDArray

from predictor.checkpoints.lora.base import Factor, Update
from predictor.checkpoints.renamed import STACKED_EXPERTS

_KEPT_STACKS = 4  # experts are packed in turn, each from both halves of its gate and of its up


def unstack(updates: Mapping[str, Update]) -> dict[str, Update]:
    """A stack's halves are [experts, rank, inputs] and [experts, outputs, rank]. Other updates stay."""
    read: Callable[[Factor], NDArray[Any]] = functools.lru_cache(_KEPT_STACKS)(lambda stack: stack.read())

    def part(stack: Factor, expert: int, first: int, count: int) -> Factor:
        return Factor((count, stack.shape[2]), lambda: read(stack)[expert, first : first + count])

    result = {}
    for module, update in updates.items():
        if len(update.down.shape) == 2 or not (stack := STACKED_EXPERTS.fullmatch(module)):
            result[module] = update
            continue
        names = stack[2].split("_")
        outputs = update.shape[0] // len(names)
        for expert in range(update.down.shape[0]):
            down = part(update.down, expert, 0, update.rank)  # a fused gate and up share it
            for place, name in enumerate(names):
                up = part(update.up, expert, place * outputs, outputs)
                result[f"{stack[1]}.{expert}.{name}_proj"] = Update(down, up, update.scale)
    return result
