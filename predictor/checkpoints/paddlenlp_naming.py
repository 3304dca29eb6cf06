"""How PaddleNLP and its successors save a family, where that is not as they save Llama."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from predictor.checkpoints.base import EMBEDDING


class Fusion(NamedTuple):
    """A module that holds several. Its rows are `groups` like runs, which the parts share in this order."""

    module: str
    groups: int
    shares: Mapping[str, int]

    def divides(self, rows: int) -> bool:
        return rows % (self.groups * sum(self.shares.values())) == 0

    def parts(self, name: str, rows: int) -> Iterator[tuple[str, range]]:
        """Each part's name, with its rows in the first run."""
        unit, first = rows // (self.groups * sum(self.shares.values())), 0
        for part, share in self.shares.items():
            yield name.replace(self.module, part), range(first, first := first + share * unit)


@dataclass(frozen=True, kw_only=True, eq=False)
class PaddleNaming:
    model_type: str | None = None  # where it is not transformers'. It begins the tensors' names
    architectures: tuple[str, ...] = ()  # further classes that save these weights
    # From its config.json to transformers', which may be another family's.
    read_config: Callable[[dict[str, Any]], dict[str, Any]] = dict
    # Modules that an auto_map may name, whose config.json is that one although their weights are PyTorch's.
    config_also_in: tuple[str, ...] = ()
    renames: Mapping[str, str] = field(default_factory=dict)  # once the names begin with "model."
    tables: tuple[str, ...] = (EMBEDDING,)  # as renamed. Other matrices are [inputs, outputs]
    gate_up: str = "gate_up_fused_proj"  # the gate's rows come first
    # Under its own `model_type`, and if query heads share KV heads, qkv_proj is all Q, all K, then all V.
    stacks_qkv: bool = False

    def rename(self, stored: str, model_types: Collection[str]) -> str:
        """A tensor's name begins with one of these, where transformers has "model"."""
        first, dot, rest = stored.partition(".")
        name = f"model.{rest}" if dot and first in model_types else stored
        for pattern, replacement in self.renames.items():
            name = re.sub(pattern, replacement, name)
        return name

    def fusion(self, stored: str, heads: object, kv_heads: object) -> Fusion | None:
        """Of a tensor that holds several modules."""
        if f".{self.gate_up}." in stored:
            return Fusion(self.gate_up, 1, {"gate_proj": 1, "up_proj": 1})
        if ".qkv_proj." not in stored or not (isinstance(heads, int) and isinstance(kv_heads, int)):
            return None
        if not 0 < kv_heads <= heads:
            return None
        is_stacked = self.stacks_qkv and stored.startswith(f"{self.model_type}.") and kv_heads < heads
        # Otherwise each KV head has a run: its query heads, its key, its value.
        shares = {"q_proj": heads // kv_heads, "k_proj": 1, "v_proj": 1}
        return Fusion("qkv_proj", 1 if is_stacked else kv_heads, shares)
