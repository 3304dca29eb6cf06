"""An EAGLE-3 head in a GGUF file, as llama.cpp's converter writes it. It needs the `gguf` package."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from predictor.checkpoints.files import damaged
from predictor.checkpoints.gguf.config import GgufSettings, usual_config
from predictor.checkpoints.gguf.file import GgufFile
from predictor.checkpoints.gguf.naming import GgufNaming
from predictor.checkpoints.gguf.weights import GgufWeights

ARCHITECTURE = "eagle3"
_EMBEDDING, _TOKENS = "token_embd.weight", "d2t"
_NAMING = GgufNaming(
    ARCHITECTURE,
    pairs_rows=True,
    modules={"fc": "fc", "enc.output_norm": "input_norm", "blk.N.attn_norm_2": "model.layers.N.hidden_norm"},
)


class Eagle3File(GgufFile):
    def __init__(self, path: Path, target_vocabulary: int) -> None:
        super().__init__(path)
        self.names = [name for name in self.names if name != _TOKENS]  # which is no weight
        self._vocabulary = self.metadata.get(f"{ARCHITECTURE}.vocab_size", target_vocabulary)

    def shape(self, name: str) -> tuple[int, ...]:
        """A config is read as if the file had the embedding that it takes from the target."""
        return (self._vocabulary,) if name == _EMBEDDING and name not in self else super().shape(name)

    def config(self) -> dict[str, Any]:
        settings = GgufSettings(self, ARCHITECTURE)
        own = usual_config(settings) | {
            "architectures": ["LlamaForCausalLMEagle3"],
            "eagle_aux_hidden_state_layer_ids": settings.require("target_layers"),
        }
        own |= {
            key: settings.take(key)
            for key in ("target_hidden_size", "norm_before_residual", "norm_before_fc")
        }
        settings.refuse_the_rest()
        return own

    def weights(self, config: dict[str, Any]) -> GgufWeights:
        return GgufWeights(self, _NAMING, config)

    def tokens(self) -> NDArray[np.int64] | None:
        """The target's token for each row of the output layer, if that is cut."""
        if _TOKENS not in self:
            return None
        if self.kind(_TOKENS) not in ("I32", "I64"):
            raise damaged(self.path, f"{_TOKENS} does not hold whole numbers")
        stored = np.int32 if self.kind(_TOKENS) == "I32" else np.int64
        return self.read_blocks(_TOKENS).view(stored).ravel().astype(np.int64)
