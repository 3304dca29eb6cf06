"""GGUF's names for a model's modules, each with transformers' name for it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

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


@dataclass(frozen=True, eq=False)
class GgufNaming:
    architecture: str  # of families that share one, a file gets the first whose settings it fits
    pairs_rows: bool = False  # a RoPE head's rows i and i + head_dim / 2 are stored as 2i and 2i + 1
    modules: Mapping[str, str] = field(default_factory=dict)  # beside USUAL_MODULES, or in their place
    read_config: Callable[[GgufSettings], dict[str, Any]] = usual_config
    needs: str | None = None  # a setting without which a file is not of this family
    adds_one_to_norms: bool = False  # to their stored weights

    def module_of(self, stored: str) -> str | None:
        """transformers' name for a module of the file."""
        return _translate(stored, self._modules)

    def stored_as(self, module: str) -> str | None:
        return _translate(module, self._stored)

    def is_paired(self, stored: str) -> bool:
        return self.pairs_rows and stored.rpartition(".")[2] in _BEFORE_ROPE

    @cached_property
    def _modules(self) -> dict[str, str]:
        usual = {own: theirs for own, theirs in USUAL_MODULES.items() if theirs not in self.modules.values()}
        return usual | dict(self.modules)

    @cached_property
    def _stored(self) -> dict[str, str]:
        return {theirs: own for own, theirs in self._modules.items()}


def _translate(name: str, table: Mapping[str, str]) -> str | None:
    if number := _LAYER_NUMBER.search(name):
        pattern = table.get(_LAYER_NUMBER.sub("N", name, count=1))
        return pattern and pattern.replace(".N.", f".{number[0]}.")
    return None if ".N." in name else table.get(name)
