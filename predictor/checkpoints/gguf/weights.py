"""A GGUF model's tensors under transformers' names, and in its layout."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from predictor.checkpoints.families import Family, find_family
from predictor.checkpoints.gguf import names
from predictor.checkpoints.gguf.config import ROTARY_DIVISORS
from predictor.checkpoints.gguf.file import FLOAT_KINDS, GgufFile
from predictor.errors import PredictorError


class _Expected(NamedTuple):
    name: str  # transformers'
    stored_name: str
    shape: tuple[int, ...]
    is_paired: bool = False  # see Family.gguf_pairs_rows


def _expected_tensors(config: Mapping[str, Any], family: Family) -> Iterator[_Expected]:
    hidden, inner, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    for stored, module in names.TABLES.items():
        if stored != "output" or not config["tie_word_embeddings"]:
            yield _Expected(f"{module}.weight", f"{stored}.weight", (config["vocab_size"], hidden))
    yield _Expected("model.norm.weight", "output_norm.weight", (hidden,))
    shapes: dict[str, tuple[int, ...]] = {
        "attn_norm.weight": (hidden,),
        "attn_q.weight": (queries, hidden),
        "attn_k.weight": (keys, hidden),
        "attn_v.weight": (keys, hidden),
        "attn_output.weight": (hidden, queries),
        "ffn_norm.weight": (hidden,),
        "ffn_gate.weight": (inner, hidden),
        "ffn_up.weight": (inner, hidden),
        "ffn_down.weight": (hidden, inner),
    }
    if family.qkv_bias:
        shapes |= {"attn_q.bias": (queries,), "attn_k.bias": (keys,), "attn_v.bias": (keys,)}
    if family.head_norms:
        shapes |= {"attn_q_norm.weight": (head,), "attn_k_norm.weight": (head,)}
    modules = names.PROJECTIONS | names.NORMS
    for index in range(config["num_hidden_layers"]):
        for stored_name, shape in shapes.items():
            stored, part = stored_name.split(".")
            name = f"model.layers.{index}.{modules[stored]}.{part}"
            is_paired = family.gguf_pairs_rows and stored in names.ROTATED
            yield _Expected(name, f"blk.{index}.{stored_name}", shape, is_paired)


class GgufWeights:
    """A TensorSource. The file must hold exactly the tensors that its metadata implies."""

    def __init__(self, file: GgufFile, config: Mapping[str, Any]) -> None:
        family = find_family(config)
        self._file, self._head_dim = file, config["head_dim"]
        self._tensors: dict[str, _Expected] = {}
        for tensor in _expected_tensors(config, family):
            if (found := file.shape(tensor.stored_name)) != tensor.shape:
                raise PredictorError(
                    f"{tensor.stored_name} in {file.path} has shape {list(found)}, but the file's metadata "
                    f"implies {list(tensor.shape)}; convert or download it again"
                )
            self._tensors[tensor.name] = tensor
        known = {tensor.stored_name for tensor in self._tensors.values()} | {ROTARY_DIVISORS}
        for name in file.names:
            if name not in known:
                raise PredictorError(
                    f"{file.path} has the tensor {name!r:.80}, which is not supported in a "
                    f"{family.gguf_architecture} model; use a model without it"
                )
        for name in {file.kind(name): name for name in file.names}.values():
            file.read(name, 0, 1)  # a kind that cannot be decoded is refused before any loading

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def shape(self, name: str) -> tuple[int, ...]:
        return self._find(name).shape

    def dtype(self, name: str) -> str:
        kind = self._file.kind(self._find(name).stored_name)
        return FLOAT_KINDS[kind].name if kind in FLOAT_KINDS else kind

    def read(self, name: str, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        return self._rows(self._file.read, name, start, stop)

    def read_blocks(self, name: str, start: int = 0, stop: int | None = None) -> NDArray[np.uint8]:
        return self._rows(self._file.read_blocks, name, start, stop)

    def fingerprint(self) -> str:
        return self._file.fingerprint()

    def _rows(
        self, read: Callable[[str, int, int | None], NDArray[Any]], name: str, start: int, stop: int | None
    ) -> NDArray[Any]:
        tensor, head = self._find(name), self._head_dim
        rows = range(tensor.shape[0])[start:stop]
        if not tensor.is_paired or not rows:
            return read(tensor.stored_name, start, stop)
        first = rows.start - rows.start % head
        whole_heads = read(tensor.stored_name, first, rows.stop + -rows.stop % head)
        order = np.arange(len(whole_heads)).reshape(-1, head // 2, 2).transpose(0, 2, 1).ravel()
        return whole_heads[order[rows.start - first : rows.stop - first]]

    def _find(self, name: str) -> _Expected:
        if name not in self._tensors:
            raise PredictorError(f"{self._file.path} has no tensor for {name}; convert or download it again")
        return self._tensors[name]
