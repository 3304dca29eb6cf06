"""A GGUF model's tensors under transformers' names, and in its layout."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from predictor.checkpoints.gguf_config import ROTARY_DIVISORS
from predictor.checkpoints.gguf_file import FLOAT_KINDS, GgufFile
from predictor.errors import PredictorError


class _Expected(NamedTuple):
    name: str  # transformers'
    stored_name: str
    shape: tuple[int, ...]
    is_paired: bool = False  # a head's rows i and i + head_dim / 2 are stored as 2i and 2i + 1


def _expected_tensors(config: Mapping[str, Any], architecture: str) -> Iterator[_Expected]:
    hidden, inner, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    yield _Expected("model.embed_tokens.weight", "token_embd.weight", (config["vocab_size"], hidden))
    yield _Expected("model.norm.weight", "output_norm.weight", (hidden,))
    if not config["tie_word_embeddings"]:
        yield _Expected("lm_head.weight", "output.weight", (config["vocab_size"], hidden))
    layer = [
        _Expected("input_layernorm.weight", "attn_norm.weight", (hidden,)),
        _Expected("self_attn.q_proj.weight", "attn_q.weight", (queries, hidden), architecture == "llama"),
        _Expected("self_attn.k_proj.weight", "attn_k.weight", (keys, hidden), architecture == "llama"),
        _Expected("self_attn.v_proj.weight", "attn_v.weight", (keys, hidden)),
        _Expected("self_attn.o_proj.weight", "attn_output.weight", (hidden, queries)),
        _Expected("post_attention_layernorm.weight", "ffn_norm.weight", (hidden,)),
        _Expected("mlp.gate_proj.weight", "ffn_gate.weight", (inner, hidden)),
        _Expected("mlp.up_proj.weight", "ffn_up.weight", (inner, hidden)),
        _Expected("mlp.down_proj.weight", "ffn_down.weight", (hidden, inner)),
    ]
    if architecture == "qwen2":
        sizes = {"q": queries, "k": keys, "v": keys}
        layer += [_Expected(f"self_attn.{x}_proj.bias", f"attn_{x}.bias", (n,)) for x, n in sizes.items()]
    if architecture == "qwen3":
        layer += [_Expected(f"self_attn.{x}_norm.weight", f"attn_{x}_norm.weight", (head,)) for x in "qk"]
    for index in range(config["num_hidden_layers"]):
        for name, stored_name, shape, is_paired in layer:
            yield _Expected(f"model.layers.{index}.{name}", f"blk.{index}.{stored_name}", shape, is_paired)


class GgufWeights:
    """A TensorSource. The file must hold exactly the tensors that its metadata implies."""

    def __init__(self, file: GgufFile, config: Mapping[str, Any], architecture: str) -> None:
        self._file, self._head_dim = file, config["head_dim"]
        self._tensors: dict[str, _Expected] = {}
        for tensor in _expected_tensors(config, architecture):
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
                    f"{file.path} has the tensor {name!r:.80}, which is not supported in a {architecture} "
                    "model; use a model without it"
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
