"""PEFT's `target_parameters` on stacked experts. Its files say neither which stack nor which way round."""

import re
from collections.abc import Mapping

from predictor.checkpoints.lora.base import Adapter, Base, Factor, Update

# Until this version, PEFT took a stack for [experts, inputs, outputs].
_TURNED_SINCE = (0, 19, 1)


def stacks_of(
    adapter: Adapter, flat: Mapping[str, tuple[str, Update]], base: Base, version: object
) -> dict[str, tuple[str, Update]]:
    """From each module's experts and the update as stored, to its parameter and the update as a stack.

    The shapes decide. Only where all are square does the version that saved them.
    """
    is_old = tuple(map(int, re.findall(r"\d{1,9}", str(version))[:3])) < _TURNED_SINCE
    misfits = []
    for is_transposed in (is_old, not is_old):
        found = {key: _stack(*own, base, is_transposed) for key, own in flat.items()}
        if all(found.values()):
            return {key: own for key, own in found.items() if own}
        misfits += [key for key, own in found.items() if not own]
    shapes = [list(half.shape) for half in flat[misfits[0]][1][:2]]
    raise adapter.misfit(
        f"its {misfits[0]:.80} is {shapes[0]} and {shapes[1]}, which fit no experts of the model"
    )


def _stack(experts: str, flat: Update, base: Base, is_transposed: bool) -> tuple[str, Update] | None:
    count = base.experts_in(experts)
    if not count or flat.rank % count:
        return None
    hidden, inner = base.shapes[f"{experts}.0.down_proj.weight"]
    (rows, columns), rank = flat.shape, flat.rank // count
    # The expert is the slowest index of A's rows, and the fastest of B's columns.
    down = Factor((count, rank, columns), lambda: flat.down.read().reshape(count, rank, columns))
    up = Factor((count, rows, rank), lambda: flat.up.read().reshape(rows, rank, count).transpose(2, 0, 1))
    update = Update(down, up).transposed() if is_transposed else Update(down, up)
    parameter = {(2 * inner, hidden): "gate_up_proj", (hidden, inner): "down_proj"}.get(update.shape)
    return (parameter, update) if parameter else None
