"""GGUF's names for a model's modules, each with transformers' name for it, and what its converter changes."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from predictor.checkpoints.base import EMBEDDING, OUTPUT
from predictor.checkpoints.gguf.config import GgufSettings, usual_config

_MLP = ("gate", "up", "down")
# N is a layer's number.
USUAL_MODULES = {
    "token_embd": EMBEDDING,
    "output": OUTPUT,
    "output_norm": "model.norm",
    "blk.N.attn_norm": "model.layers.N.input_layernorm",
    "blk.N.attn_q": "model.layers.N.self_attn.q_proj",
    "blk.N.attn_k": "model.layers.N.self_attn.k_proj",
    "blk.N.attn_v": "model.layers.N.self_attn.v_proj",
    "blk.N.attn_q_norm": "model.layers.N.self_attn.q_norm",
    "blk.N.attn_k_norm": "model.layers.N.self_attn.k_norm",
    "blk.N.attn_output": "model.layers.N.self_attn.o_proj",
    "blk.N.ffn_norm": "model.layers.N.post_attention_layernorm",
    "blk.N.ffn_gate": "model.layers.N.mlp.gate_proj",
    "blk.N.ffn_up": "model.layers.N.mlp.up_proj",
    "blk.N.ffn_down": "model.layers.N.mlp.down_proj",
    "blk.N.ffn_gate_inp": "model.layers.N.mlp.gate",
    "blk.N.ffn_gate_inp_shexp": "model.layers.N.mlp.shared_expert_gate",
    **{f"blk.N.ffn_{own}_exps": f"model.layers.N.mlp.experts.{own}_proj" for own in (*_MLP, "gate_up")},
    **{f"blk.N.ffn_{own}_shexp": f"model.layers.N.mlp.shared_expert.{own}_proj" for own in _MLP},
}
_BEFORE_ROPE = ("attn_q", "attn_k", "attn_q_norm", "attn_k_norm")
_LAYER_NUMBER = re.compile(r"(?<=\.)(0|[1-9][0-9]*)(?=\.)")


class Moved(NamedTuple):
    """An axis of a weight that the converter reorders."""

    axis: int  # 0 for the outputs, 1 for the inputs
    sources: NDArray[Any]  # for each place in the file, that in transformers


class Layout(NamedTuple):
    """What the converter does that depends on the model's sizes. Names are of what lies below a layer."""

    # Modules of the file that hold the rows of two, each with their names there and the first's rows.
    joined: Mapping[str, tuple[str, str, int]] = {}
    # By transformers' name. Blocks can't be cut, so these stay as they are stored, and `build` heeds that.
    moved: Mapping[str, Moved] = {}


@dataclass(frozen=True, eq=False)
class GgufNaming:
    architecture: str  # of families that share one, a file gets the first whose settings it fits
    pairs_rows: bool = False  # a RoPE head's rows i and i + head_dim / 2 are stored as 2i and 2i + 1
    # Beside USUAL_MODULES, or in their place. A tensor that is no module's `weight` or `bias` is named whole.
    modules: Mapping[str, str] = field(default_factory=dict)
    read_config: Callable[[GgufSettings], dict[str, Any]] = usual_config
    needs: str | None = None  # a setting without which a file is not of this family
    # Patterns for the file's tensors whose values the converter changes, each with what undoes that.
    restores: Mapping[str, Callable[[NDArray[Any]], NDArray[Any]]] = field(default_factory=dict)
    layout: Callable[[Mapping[str, Any]], Layout] = lambda config: Layout()

    def tensors_in(self, stored: str, config: Mapping[str, Any]) -> dict[str, slice]:
        """transformers' names for what a tensor of the file holds, each with its rows. Empty if unknown."""
        module, _, part = stored.rpartition(".")
        layer, _, own = module.rpartition(".")
        pieces = {stored: slice(None)}
        if joined := self.layout(config).joined.get(own):
            first, second, rows = joined
            pieces = {f"{layer}.{first}.{part}": slice(rows), f"{layer}.{second}.{part}": slice(rows, None)}
        names = {_translate_tensor(piece, self._modules): rows for piece, rows in pieces.items()}
        return {_as_mtp(name, config): rows for name, rows in names.items() if name}

    def stored_as(self, name: str) -> str:
        """For a tensor that a file lacks."""
        return _translate_tensor(name, self._stored) or name

    def is_paired(self, stored: str) -> bool:
        """Of a tensor of the file."""
        return self.pairs_rows and stored.rpartition(".")[0].rpartition(".")[2] in _BEFORE_ROPE

    @cached_property
    def _modules(self) -> dict[str, str]:
        usual = {own: theirs for own, theirs in USUAL_MODULES.items() if theirs not in self.modules.values()}
        return usual | dict(self.modules)

    @cached_property
    def _stored(self) -> dict[str, str]:
        return {theirs: own for own, theirs in self._modules.items()}


def less_one(values: NDArray[Any]) -> NDArray[Any]:
    """Where a norm scales by 1 + w, the converter adds the 1."""
    return np.asarray(values - 1)


def _as_mtp(name: str, config: Mapping[str, Any]) -> str:
    """A file numbers its layers for multi-token prediction on from the model's own."""
    if config.get("mtp_num_hidden_layers") and (found := re.fullmatch(r"model\.layers\.(\d+)(\..*)", name)):
        number = int(found[1]) - config["num_hidden_layers"]
        return f"mtp.layers.{number}{found[2]}" if number in range(config["mtp_num_hidden_layers"]) else name
    return name


def _translate_tensor(name: str, table: Mapping[str, str]) -> str | None:
    module, _, part = name.rpartition(".")
    if (translated := _translate(module, table)) and part in ("weight", "bias"):
        return f"{translated}.{part}"
    return _translate(name, table)


def _translate(name: str, table: Mapping[str, str]) -> str | None:
    if number := _LAYER_NUMBER.search(name):
        pattern = table.get(_LAYER_NUMBER.sub("N", name, count=1))
        return pattern and pattern.replace(".N.", f".{number[0]}.")
    return None if ".N." in name else table.get(name)
