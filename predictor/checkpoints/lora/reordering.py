"""An adapter on a base of the other kind of file, where GGUF's converter reorders the rows or columns."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from predictor.checkpoints.gguf.naming import Moved
from predictor.checkpoints.lora.base import Adapter, Factor
from predictor.errors import PredictorError


def reorder(adapter: Adapter, moved: Mapping[str, Moved], for_gguf: bool) -> None:
    """Puts the updates, whose shapes have been checked, in the base's order."""
    if adapter.is_gguf == for_gguf:
        return
    for ending, (axis, sources) in moved.items():
        order = sources if for_gguf else np.argsort(sources)
        for module, update in adapter.updates.items():
            if f"{module}.weight".endswith(f".{ending}"):
                adapter.updates[module] = (
                    update._replace(down=_taken(update.down, order, 1))
                    if axis
                    else update._replace(up=_taken(update.up, order, 0))
                )
        for name in (name for name in adapter.replacements if name.endswith(f".{ending}")):
            raise PredictorError(
                f"the adapter {adapter.name} holds a whole {name}, which a GGUF file has in another order; "
                "use the model's safetensors with it"
            )


def _taken(factor: Factor, order: NDArray[Any], axis: int) -> Factor:
    return Factor(factor.shape, lambda: factor.read().take(order, axis))
