"""What every kind of LoRA adapter offers, whichever files it came from."""

import hashlib
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from predictor.checkpoints.base import TensorSource, float_type
from predictor.checkpoints.naming import Naming
from predictor.checkpoints.stored_array import StoredArray
from predictor.errors import PredictorError


class Base(NamedTuple):
    """What a reader must know of the model under the adapter."""

    families: tuple[Naming, ...]  # its own first, then any that its file does not tell it from
    classes: tuple[str, ...]  # that an adapter may have been trained on
    config: Mapping[str, Any]  # checked, and with its family's defaults
    num_heads: int
    num_kv_heads: int
    head_dim: int
    tied_embeddings: bool
    shapes: Mapping[str, tuple[int, ...]]  # of the tensors that it reads
    unused: re.Pattern[str]  # for those that have no part in the next token, such as a vision tower's

    def rename(self, module: str) -> str:
        """To the name that the family's file reads."""
        return self.families[0].rename(f"{module}.weight").removesuffix(".weight")

    def experts_in(self, module: str) -> int:
        return next(number for number in count() if f"{module}.{number}.down_proj.weight" not in self.shapes)


class Factor(NamedTuple):
    """One half of an update, which stays in its file until it is read."""

    shape: tuple[int, ...]
    read: Callable[[], NDArray[Any]]

    @classmethod
    def stored(cls, name: str, array: StoredArray) -> "Factor":
        float_type(name, array)
        return cls(array.shape, array.read)

    def transposed(self) -> "Factor":
        return Factor((*self.shape[:-2], *self.shape[-2:][::-1]), self._read_transposed)

    def rows(self, chosen: slice) -> "Factor":
        """Along its first axis."""
        return Factor((len(range(self.shape[0])[chosen]), *self.shape[1:]), lambda: self.read()[chosen])

    def _read_transposed(self) -> NDArray[Any]:
        return self.read().swapaxes(-1, -2)


class Update(NamedTuple):
    """Adds `scale * up @ down` to a weight in transformers' layout. A stack has its experts' axis first."""

    down: Factor  # [rank, inputs]
    up: Factor  # [outputs, rank]
    scale: float = 1.0

    @property
    def rank(self) -> int:
        return self.down.shape[-2]

    @property
    def shape(self) -> tuple[int, int]:
        return self.up.shape[-2], self.down.shape[-1]

    def transposed(self) -> "Update":
        return Update(self.up.transposed(), self.down.transposed(), self.scale)


@dataclass
class Adapter:
    name: str
    files: Sequence[Path]
    trained_on: object = None  # as its author named the base. Names of copies differ, so it proves nothing.
    is_gguf: bool = False  # and so in the order of a GGUF base's weights
    covers_every_layer: bool = False  # by its own account
    updates: dict[str, Update] = field(default_factory=dict)  # by the family's name for the module
    # Whole tensors that stand in for the base's, each as its source and its name there.
    replacements: dict[str, tuple[TensorSource, str]] = field(default_factory=dict)

    def fingerprint(self) -> str:
        """Resume records and draft heads hold this, so it must never change."""
        digest = hashlib.sha256()
        for path in self.files:
            with path.open("rb") as file:
                while piece := file.read(2**20):
                    digest.update(piece)
        return digest.hexdigest()

    def add(self, module: str, update: Update) -> None:
        if self.updates.setdefault(module, update) is not update:
            raise self.damaged(f"it has {module:.80} under two names")

    def pair(self, module: str, halves: Mapping[str, Factor], stack: tuple[int, ...] = ()) -> Update:
        """A module's halves, which a reader found under "down" and "up", checked against each other.

        `stack` is the axis that both have first, if any.
        """
        if len(halves) < 2:
            raise self.damaged(f"it has only one of the two matrices of {module:.80}")
        down, up = halves["down"], halves["up"]
        is_whole = all(len(half.shape) > 1 and half.shape[:-2] == stack for half in (down, up))
        if not is_whole or not 0 < down.shape[-2] == up.shape[-1]:
            raise self.damaged(f"the matrices of {module:.80} are {list(down.shape)} and {list(up.shape)}")
        return Update(down, up)

    def scaled(self, module: str, update: Update, rank: object, alpha: object, rslora: object) -> Update:
        """The update with the scale that the adapter's settings give it."""
        if rank != update.rank:
            raise self.damaged(f"{module:.80} has rank {update.rank}, but its settings say {rank!r:.20}")
        if isinstance(alpha, bool) or not isinstance(alpha, int | float) or not abs(alpha) < 1e9:
            raise self.damaged(f"its alpha is {alpha!r:.20}")
        if rslora not in (None, False, True):
            raise self.damaged(f"its rslora setting is {rslora!r:.20}")
        return update._replace(scale=alpha / (math.sqrt(update.rank) if rslora else update.rank))

    def damaged(self, fault: str) -> PredictorError:
        return PredictorError(f"the adapter {self.name} is damaged: {fault}; download or save it again")

    def other_maths(self, what: str, value: object = None) -> PredictorError:
        setting = what if value in (None, True) else f"{what} {value!r:.40}"
        return PredictorError(
            f"the adapter {self.name} has {setting:.120}, which is not supported; "
            "use a plain LoRA adapter, or merge this one into its base and load that"
        )

    def other_family(self, trained: object, own: str) -> PredictorError:
        return self.misfit(f"it was trained on {trained!s:.60}, and the model is {own}")

    def misfit(self, fault: str) -> PredictorError:
        named = f", which it names {self.trained_on!r:.100}" if self.trained_on else ""
        return PredictorError(
            f"the adapter {self.name} is for another base: {fault}; use the model it was trained on{named}"
        )
