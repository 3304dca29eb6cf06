"""Paddle's memory on the first visible GPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from predictor.errors import PredictorError
from predictor.ops.cuda import summary_of
from predictor.ops.framework import copy_to, paddle, silenced
from predictor.ops.operands import Tensor

SELECTED = "FLAGS_selected_gpus"


class PaddleGpuMemory:
    def __init__(self, card_name: str) -> None:
        """Starts CUDA. Paddle makes its context on the first use of a place, and logs as it does."""
        try:
            with silenced():
                self._place = paddle.CUDAPlace(0)
                self.empty([1], "float32")
                self.upload(np.zeros(1, np.float32))
        except (MemoryError, OSError, RuntimeError, ValueError) as error:
            raise PredictorError(f"{_start_failure(error, card_name)}, or use device cpu") from error

    def empty(self, shape: Sequence[int], dtype: str) -> Tensor:
        return paddle.empty(list(shape), dtype, device=self._place)

    def upload(self, array: NDArray[Any]) -> Tensor:
        return copy_to(array, self._place)

    def release_unused(self) -> None:
        # Paddle opens a context on each selected GPU for this, and by default all are selected.
        before = paddle.get_flags(SELECTED)
        paddle.set_flags({SELECTED: "0"})
        try:
            paddle.device.cuda.empty_cache()
        finally:
            paddle.set_flags(before)


def _start_failure(error: Exception, card_name: str) -> str:
    text = " ".join(str(error).split())
    if isinstance(error, MemoryError) or "out of memory" in text.lower():
        return f"{card_name} has no free memory; free some, pick another card with CUDA_VISIBLE_DEVICES"
    if "GPU architecture" in text or "no kernel image" in text:
        return (
            f"this paddlepaddle-gpu has no code for {card_name}; install the wheel of a later CUDA, as "
            "docs/gpu.md says (cu129 or cu130 for RTX 50 cards)"
        )
    return f"Paddle could not start {card_name} ({summary_of(error)}); check nvidia-smi"
